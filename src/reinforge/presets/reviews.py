"""The task of continuing the start of a review so that a sentiment classifier finds it positive."""

from reinforge.language.envs.prompts import Prompts

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SUBJECTS = {
    False: "film movie book show album game play novel series story restaurant hotel",
    True: "documentary sequel concert musical comedy thriller",
}
_OPENINGS = (
    "This {} is",
    "I thought the {} was",
    "The first half of the {}",
    "When the {} began, I",
    "My friends said that the {}",
    "To be honest, this {}",
    "What I remember of the {} is",
    "I did not expect the {} to",
    "Compared with the last {}, this one",
    "In the end, the {}",
)


def reviews(held_out: bool = False) -> Prompts:
    """Returns the task. With `held_out`, the reviews are about other things than in training."""
    subjects = _SUBJECTS[held_out].split()
    return Prompts([opening.format(subject) for opening in _OPENINGS for subject in subjects], CLASSIFIER)
