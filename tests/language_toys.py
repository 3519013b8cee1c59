"""Tiny random language models, and text tasks for them."""

import gymnasium as gym
import torch

import reinforge as rf

TOKENS = ["<end>", "<user>", "<model>", "<unk>", "a", "b", "c", "?", "ab"]
END, USER, MODEL, UNKNOWN, A, B, C, QUESTION, AB = range(len(TOKENS))
TEMPLATE = (
    "{% for it in messages %}{{ '<model>' if it.role == 'assistant' else '<user>' }}{{ it.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<model>{% endif %}"
)
ROLES = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TEXT = gym.spaces.Text(100, min_length=0)


def tiny_tokenizer(chat):
    """It has no padding token, and it would join the tokens `a` and `b` if they were tokenised again."""
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({it: at for at, it in enumerate(TOKENS)}, [("a", "b")], unk_token="<unk>", fuse_unk=True)
    )
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(TOKENS[:4])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=TEMPLATE if chat else None
    )


def byte_tokenizer(template, special=(), added=()):
    """It has a token for each byte, and one for `<|`."""
    import tokenizers
    import transformers

    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({text: at for at, text in enumerate(alphabet)}, [("<", "|")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["</s>", *special])
    inner.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=template)


def tiny_model(folder, kind="llama", seed=0, auto_class="AutoModelForCausalLM", tokenizer=None, **changes):
    """GPT-2 comes with dropout and learned positions, and without a chat template."""
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 256}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"vocab_size": len(TOKENS), "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.15, **sizes | tokens | changes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    (tokenizer or tiny_tokenizer(chat=kind != "gpt2")).save_pretrained(folder)
    return str(folder)


def byte_model(folder, template=ROLES, **changes):
    """It can write any text, such as a call of a tool."""
    tokenizer = byte_tokenizer(template, ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"])
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    return tiny_model(folder, tokenizer=tokenizer, **ends | sizes | changes)


def tiny_classifier(folder):
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "label2id": {"NEGATIVE": 0, "POSITIVE": 1}}
    return tiny_model(folder, "gpt2", auto_class="AutoModelForSequenceClassification", **labels)


def stand_ins_for_the_hub():
    """Makes folders that are named like the hub's models in the manual and the presets, and so are loaded instead."""
    tiny_model("distilbert/distilgpt2", "gpt2")
    byte_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def count_a(prompts, completions):
    return [float(it.count("a")) for it in completions]


class Password(gym.Env):
    """Shows `a` or `b`. Its one reward is half for `c` in the first turn, and half for that letter in the second."""

    observation_space = action_space = TEXT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.letter, self.first = "ab"[self.np_random.integers(2)], None
        return self.letter, {}

    def step(self, action):
        if self.first is None:
            self.first = action
            return "?", 0.0, False, False, {}
        return None, (self.first == "c") / 2 + (action == self.letter) / 2, True, False, {}


class Chatter(gym.Env):
    """Its observations and episodes vary in length, and an action with `c` in it ends the episode."""

    observation_space = action_space = TEXT

    def __init__(self, turns=3, can_end=True):
        self.turns, self.can_end = turns, can_end

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return "?" * self.np_random.integers(1, 6), {}

    def step(self, action):
        self.turn += 1
        ends = self.can_end and "c" in action
        return "?" * self.np_random.integers(4), float(action.count("a")), ends, self.turn == self.turns, {}


def talking(model, env=Chatter, algorithm="grpo", language_model=None, **settings):
    """A small experiment with four groups of two envs."""
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    small = {"learning_rate": 1e-3} | ({"group_size": 2} if algorithm["name"] == "grpo" else {})
    network = {"language_model": {"name": model, "max_new_tokens": 3} | (language_model or {})}
    defaults = {"num_envs": 8, "steps": 60, "checkpoint_every": 10**6}
    return rf.Experiment(env=env, algorithm=small | algorithm, network=network, **defaults | settings)


def stored_prompts():
    """The env of a stored run, which keeps its place in a pass through the prompts."""
    return rf.Prompts(["a", "b", "a b", "b a", "b b"], count_a)
