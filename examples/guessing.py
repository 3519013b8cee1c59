"""A language model learns to find a number from hints. Run this file to train it and to see it play."""

import re

import gymnasium as gym

import reinforge as rf


class Guessing(gym.Env):
    """Three guesses always suffice for a number from 1 to 7. A player that ignores the hints wins 3 games of 7."""

    observation_space = action_space = gym.spaces.Text(100, min_length=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.guesses = self.np_random.integers(1, 8), 0
        self.possible = range(1, 8)
        return "Guess from 1 to 7:", {}

    def step(self, action):
        self.guesses += 1
        found = re.fullmatch(r"\s*([1-7])\s*", action)
        guess = int(found[1]) if found else None
        if guess is None:
            hint = " Again:"
        elif guess < self.number:
            hint, self.possible = " Higher:", [it for it in self.possible if it > guess]
        elif guess > self.number:
            hint, self.possible = " Lower:", [it for it in self.possible if it < guess]
        else:
            hint, self.possible = " Right!", []
        # With a reward for winning alone, the model settles on counting upward. So each turn also costs as much as is
        # still unknown.
        won = guess == self.number
        return hint, won - len(self.possible) / 7, won or self.guesses == 3, False, {"won": won}


def train(**settings):
    model = {"name": "distilbert/distilgpt2", "lora_rank": 16, "max_new_tokens": 1}
    algorithm = rf.PPO(learning_rate={"start": 4e-4, "end": 0}, kl_coef=0.03, epochs=1, microbatch_size=32)
    return rf.train(Guessing, algorithm, network={"language_model": model}, **{"steps": 12_000} | settings)


if __name__ == "__main__":
    run = train()
    print(f"It wins {run.evaluate(500).info['won']:.0%} of its games.")
    env, actor = Guessing(), run.policy().actor()
    for seed in range(3):
        actor.reset()
        (text, _), ended = env.reset(seed=seed), False
        while not ended:
            print(text, guess := actor.act(text), sep="", end="")
            text, _, ended, _, _ = env.step(guess)
        print(text)
