import ctypes
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import reinforge as rf
from reinforge.storage.yaml_form import parse_yaml
from reinforge.tools.deploy.c import expressions
from reinforge.tools.deploy.step import OneStep
from reinforge.tools.deploy.trial import Trial
from tests.support import ROOT, command, quick, replayed
from tests.test_docs import blocks
from tests.tools.deploy.c.building import NEEDS_GCC, STRICT, call, floats, library, run
from tests.toys import Anything

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deploy"), NEEDS_GCC]


def macros(header="policy.h"):
    return {name: int(value) for name, value in re.findall(r"^#define (\w+) (\d+)$", Path(header).read_text(), re.M)}


def files():
    return {it.name: it.read_bytes() for it in Path().iterdir() if it.is_file()}


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return rf.train(quick("Pendulum-v1", steps=32, run_dir=tmp_path_factory.mktemp("run")))


def test_the_tutorials_policy_runs_from_c_with_the_actors_actions(monkeypatch):
    page = ROOT / "docs/tutorial.md"
    Path("room.py").write_text(blocks(page, "python")[0])
    monkeypatch.syspath_prepend(Path.cwd())
    trained = rf.train(**parse_yaml(blocks(page, "yaml")[0], page.name) | {"steps": 8_000})
    assert command("export", trained.path, "policy.c", "--checkpoint", "latest").returncode == 0
    Path("radiator.c").write_text(blocks(page, "c")[0])
    kilowatts = library("radiator.c", "policy.c").kilowatts
    kilowatts.argtypes = [ctypes.c_float, ctypes.c_float, ctypes.c_int]
    kilowatts.restype = ctypes.c_float
    room = runpy.run_path("room.py")["Room"]()
    actor = rf.load(trained.path, checkpoint="latest").actor()
    actions = []
    for seed in range(3):
        observation, _ = room.reset(seed=seed)
        actor.reset()
        for minute in range(50):
            actions.append(kilowatts(observation["air"][0], observation["wanted"][0], minute == 0))
            assert actions[-1] == pytest.approx(actor.act(observation)[0], abs=1e-4)
            observation = room.step([actions[-1]])[0]
    assert np.ptp(actions) > 0.5


def test_the_manuals_example_runs():
    trained = rf.train(quick(network={"memory": "lstm"}))
    rf.export(trained, "policy.c")
    Path("pole.c").write_text(blocks(ROOT / "docs/deploying.md", "c")[0])
    push = library("pole.c", "policy.c").push
    observations = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    actions = [push(ctypes.c_void_p(seen.ctypes.data), step == 0) for step, seen in enumerate(observations)]
    assert actions == list(map(trained.policy().actor().act, observations))
    assert set(actions) == {0, 1}


def test_masks_memory_rewards_and_dicts_match_the_actor(everything, played):
    rf.export(everything, "policy.c")
    act = library("policy.c").policy_act
    defined = macros()
    assert (defined["POLICY_OBSERVATION_Z_OFFSET"], defined["POLICY_ACTION_PUSH_OFFSET"]) == (1, 1)
    # Whatever the state holds at an episode's start is ignored. The agents take turns, each with its own.
    states = np.full((len(played[0]), defined["POLICY_STATE_SIZE"]), np.nan, np.float32)
    action = np.zeros(defined["POLICY_ACTION_SIZE"], np.float32)
    for rows in played:
        for state, (start, seen, reward, mask, wanted) in zip(states, rows, strict=True):
            call(act, floats(seen["a"], seen["z"]), action, floats(mask), floats(reward), state, floats(start), state)
            assert action == pytest.approx([wanted["pick"], *wanted["push"]], abs=1e-5)


def test_a_plain_policy_has_two_arguments_and_runs_from_cpp(pendulum):
    rf.export(pendulum, "policy.c")
    assert "\nvoid policy_act(const float *observation, float *action);\n" in Path("policy.h").read_text()
    Path("main.cpp").write_text(
        '#include <cstdio>\n#include "policy.h"\n'
        "int main() {\n"
        "    float seen[] = {1, 0, 2}, action;\n"
        "    policy_act(seen, &action);\n"
        '    std::printf("%.9g", action);\n'
        "}\n"
    )
    run("gcc", "-std=c99", *STRICT, "-c", "policy.c")
    assert set(run("nm", "--undefined-only", "policy.o").split()) <= {"U", "tanhf", "__stack_chk_fail"}
    wanted = pendulum.policy().actor().act(np.float32([1, 0, 2]))[0]
    for policy in ("policy.o", "policy.c"):
        run("g++", *STRICT, "main.cpp", policy, "-o", "main")
        assert float(run("./main")) == pytest.approx(wanted, abs=1e-6)


IMAGE = spaces.Box(0, 255, (16, 16, 3), np.uint8)
ODD_TYPES = spaces.Tuple([spaces.Box(0, 999, (2,), np.uint16), spaces.Box(0, 1, (2,), np.float16)])
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), rf.Simplex(3), spaces.Box(0, 9, (), int)])
KINDS = {
    "cnn": quick(partial(Anything, IMAGE, MIXED, "observation"), connectors=["frame_stack"]),
    "residual": quick(partial(Anything, IMAGE, MIXED), network={"cnn": "residual"}),
    "gru": quick(partial(Anything, ODD_TYPES, MIXED), network={"memory": "gru"}, connectors=["frame_stack"]),
    "attention": quick("Pendulum-v1", network={"memory": "attention"}),
    "autoregressive": quick(partial(Anything, None, MIXED[0], "action_mask"), network={"autoregressive": True}),
    "rainbow": replayed("classic/tictactoe-v3", "rainbow"),
    "crossq": replayed("Pendulum-v1", "crossq"),
    "team": quick("mpe/simple_spread-v4", {"name": "mat"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_policies_pass_the_check_and_compile_cleanly(kind, caplog):
    rf.export(rf.train(KINDS[kind].model_copy(update={"steps": 64, "engine": "eager"})), "policy.c")
    assert "of the actor" in caplog.text and "untested" not in caplog.text
    assert set(files()) == {"policy.c", "policy.h"}
    run("gcc", "-std=c99", *STRICT, "-fsyntax-only", "policy.c")
    run("g++", *STRICT, "-fsyntax-only", "policy.c")


def test_a_small_change_in_a_large_number_is_not_lost():
    mains = partial(Anything, spaces.Box(49.999, 50.001, (3,)), spaces.Box(-1, 1, (1,)))
    with rf.Trainer(quick(mains, network={"hidden": []}, run_dir="run")) as trainer:
        trainer.iterate()
        trainer.policies["default"].head.output.weight.data.fill_(0.1)
        trainer.save()
    rf.export("run", "policy.c")
    seen = np.float32([49.9995, 50, 50.0009])
    action = floats(0)
    call(library("policy.c").policy_act, seen, action)
    assert action == pytest.approx(rf.load("run").actor().act(seen), abs=1e-6)


def test_a_float16_action_is_the_actors_before_its_rounding():
    coarse = partial(Anything, None, spaces.Box(1, 2, (2,), np.float16))
    run = rf.train(quick(coarse, {"learning_rate": 0.01}, steps=64, engine="eager"))
    rf.export(run, "policy.c")
    rf.export(run, "policy.onnx", float32=True)
    seen = np.float32([0.1, 0.5, -1])
    action = floats(0, 0)
    call(library("policy.c").policy_act, seen, action)
    assert action.astype(np.float16).tolist() == run.policy().actor().act(seen).tolist()


@pytest.mark.parametrize(("dtype", "off"), [(np.float32, 0.01), (np.int64, 1)])
def test_the_check_measures_an_action_near_zero_against_its_bounds(dtype, off):
    winch = partial(Anything, None, spaces.Box(-20_000, 20_000, (1, 2), dtype))
    with rf.Trainer(quick(winch, engine="eager")) as trainer:
        policy = trainer.policies["default"]
    policy.head.output.weight.data.zero_()
    trial = Trial(policy, [{"observation": np.zeros(3, np.float32), "reward": np.zeros(())}], "one row")
    step = OneStep(policy, 1, True, [])
    assert f"within {off / 20_000:.1g} " in trial.check(step, lambda _: {"action": np.full((1, 1, 2), off)})
    with pytest.raises(rf.ReinforgeError, match=r"is 0\.00015 off"):
        trial.check(step, lambda _: {"action": np.full((1, 1, 2), 3)})


def test_no_input_leads_outside_the_arrays():
    table = {"encoder": Lookup}
    rf.export(rf.train(quick(partial(Anything, spaces.Box(0, 4, (1,))), network=table)), "policy.c", trust_code=True)
    Path("main.c").write_text(
        '#include <math.h>\n#include "policy.h"\n'
        "int main(void) {\n"
        "    float inputs[] = {NAN, INFINITY, -INFINITY, 1e18f, -1e18f, 9}, action;\n"
        "    for (int i = 0; i < 6; i++) {\n"
        "        policy_act(&inputs[i], &action);\n"
        "        if (!(action >= 0 && action <= 2)) return 1;\n"
        "    }\n"
        "}\n"
    )
    traps = ["-fsanitize=undefined,bounds-strict,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    run("gcc", "-std=c99", *traps, "main.c", "policy.c", "-lm", "-o", "main")
    assert "clamp_int64" in Path("policy.c").read_text()
    run("./main")


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(41, 4))

    def forward(self, observation):
        return self.table[observation[:, 0].long()]


def test_a_users_text_stays_inside_comments_and_identifiers():
    keys = ["*/ #error out /*", "a b", "a-b", "a_b_2", "??/\n#error out", "größe\\", "\u202e", "size"]
    seen = spaces.Dict({key: spaces.Box(0, 1, (1,)) for key in keys})
    rf.export(rf.train(quick(partial(Anything, seen), steps=32)), "my-policy.v2.c")
    assert hasattr(library("my-policy.v2.c"), "my_policy_v2_act")
    defined = macros("my-policy.v2.h")
    assert sorted(value for name, value in defined.items() if name.endswith("_OFFSET")) == list(range(8))
    assert defined["MY_POLICY_V2_OBSERVATION_SIZE"] == 8


def test_the_header_lists_a_tables_words():
    rows = [f"{row},{['dry', 'wet */'][row % 2]},{row % 5},{['go', 'stop'][row % 2]},1,1" for row in range(40)]
    Path("log.csv").write_text("\n".join(["episode,obs_road,obs_speed,action,reward,terminated", *rows]))
    rf.export(rf.train(dataset="log.csv", algorithm="bc", steps=1), "policy.c")
    header = Path("policy.h").read_text()
    assert '0 for "dry", 1 for "wet <U+002A>/"' in header and '0 for "go", 1 for "stop"' in header
    assert hasattr(library("policy.c"), "policy_act")


@pytest.mark.parametrize("file", ['a".c', "a\n.c", "2.c", "-o.c", "größe.c"])
def test_a_name_that_c_cannot_take_is_refused(pendulum, file):
    with pytest.raises(rf.SettingsError, match="names the C function"):
        rf.export(pendulum, file)
    assert not files()


def test_only_an_exported_header_is_replaced(pendulum):
    Path("mine.h").write_text("int mine;")
    with pytest.raises(rf.SettingsError, match="not from an export"):
        rf.export(pendulum, "mine.c")
    assert files() == {"mine.h": b"int mine;"}
    rf.export(pendulum, "policy.c")
    first = files()
    rf.export(pendulum, "policy.c")
    assert files() == first


@pytest.mark.parametrize(("operator", "words"), [("-", "off the actor"), ("@", "cannot build")])
def test_the_check_runs_the_c_text_and_a_failure_leaves_the_old_files(pendulum, monkeypatch, operator, words):
    rf.export(pendulum, "policy.c")
    before = files()
    monkeypatch.setitem(expressions._OPERATORS, "fadd", operator)
    with pytest.raises(rf.ReinforgeError, match=words):
        rf.export(pendulum, "policy.c")
    assert files() == before


class Drifting(torch.nn.Module):
    calls = 0

    def forward(self, observation):
        Drifting.calls += 1
        return (observation + Drifting.calls).sin()


def test_without_a_compiler_the_instructions_are_checked_and_it_says_so(everything, monkeypatch, caplog):
    rf.export(everything, "policy.c")
    compiled = files()
    drifting = rf.train(quick("Pendulum-v1", network={"encoder": Drifting}, steps=32, engine="eager"))
    monkeypatch.setenv("PATH", "")
    rf.export(everything, "policy.c")
    assert "The C text itself is untested" in caplog.text
    with pytest.raises(rf.ReinforgeError, match="off the actor"):
        rf.export(drifting, "policy.c", trust_code=True)
    assert files() == compiled


def test_a_varying_number_of_items_is_refused():
    jobs = spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True)
    trained = rf.train(quick(partial(Anything, jobs), steps=32, engine="eager"))
    assert "any number of items" in command("export", trained.path, "policy.c").stderr
    assert not files()
