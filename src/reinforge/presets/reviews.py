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
    """With `held_out`, the reviews are about other things than in training."""
    return Prompts([it.format(subject) for it in _OPENINGS for subject in _SUBJECTS[held_out].split()], CLASSIFIER)
