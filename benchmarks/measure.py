"""The steady-state training speed of one library on one workload, as a line of JSON.

Each library is a function from a workload to `advance`, which trains a little and returns the env steps taken.
`env` steps the environment alone with ready-made actions: no trainer can beat that.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from workloads import WORKLOADS

# These two force an old, slower BLAS kernel. It is chosen when NumPy is imported.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
STARTED = time.perf_counter()


def make_env(work):
    import gymnasium as gym

    if not work.atari:
        return gym.make(work.env)
    import ale_py

    gym.register_envs(ale_py)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make(work.env, frameskip=1)), 4)


def native_vector(work):
    import gymnasium as gym

    if work.atari:
        import ale_py

        gym.register_envs(ale_py)
        return gym.make_vec(work.env, work.envs, vectorization_mode="vector_entry_point", reward_clipping=False)
    return gym.make_vec(work.env, work.envs, vectorization_mode="vector_entry_point")


def is_native(work):
    return work.envs > 16 or work.atari


def env_alone(work, options):
    env = native_vector(work) if is_native(work) else make_env(work)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(50 if is_native(work) else 1000)]

    def advance():
        for action in actions:
            ended = env.step(action)[2:4]
            if not is_native(work) and any(ended):
                env.reset()
        return len(actions) * getattr(env, "num_envs", 1)

    return advance


def experiment_for(work, **settings):
    import reinforge as rf

    algorithm = {"name": work.algorithm, "minibatch_size": work.minibatch, "rollout_length": work.rollout}
    if work.algorithm == "ppo":
        algorithm |= {"epochs": work.epochs, "learning_rate": {"start": 5e-4}, "gamma": 0.99, "entropy_coef": 0}
    else:
        algorithm |= {"steps_per_update": work.steps_per_update, "warmup_steps": 300, "replay_capacity": 100_000}
    if work.algorithm == "dqn":
        algorithm |= {"exploration": {"name": "epsilon_greedy", "epsilon": 0.05}, "double": False}
    env = work.tensor_env or (partial(native_vector, work) if is_native(work) else work.env)
    network = {"hidden": work.hidden} | ({"memory": "lstm", "memory_size": work.lstm} if work.lstm else {})
    if work.algorithm == "ppo":
        network["activation"] = "tanh"
    if work.algorithm == "ppo" and work.env == "HalfCheetah-v5":
        network["distribution"] = "gaussian"
    if work.atari:
        settings["connectors"] = ["clip_reward"]
    return rf.Experiment(
        env=env, algorithm=algorithm, network=network, num_envs=work.envs, steps=10**8, device="cpu", **settings
    )


def reinforge(work, options):
    import reinforge as rf

    settings = {"workers": options.workers, "precision": "bfloat16" if options.bfloat16 else "float32"}
    if options.runners:
        settings["cluster"] = {"runners": options.runners}
    trainer = rf.Trainer(experiment_for(work, run_dir=options.folder, **settings))
    options.closing.enter_context(trainer)

    def advance():
        before = trainer.steps
        while trainer.steps < before + 500:
            engine = trainer.iterate()["engine"]
            assert engine == "captured"
        return trainer.steps - before

    return advance


def baselines(work, options, library):
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    envs = (SubprocVecEnv if options.workers else DummyVecEnv)([lambda: make_env(work)] * work.envs)
    network = {"net_arch": list(work.hidden)} if work.hidden else {}
    policy = "CnnPolicy" if work.atari else "MlpPolicy"
    algorithm = getattr(library, work.algorithm.upper())
    if work.algorithm == "ppo":
        chunk, settings = work.envs * work.rollout, {"n_steps": work.rollout, "n_epochs": work.epochs}
    else:
        chunk, settings = 500, {"train_freq": work.steps_per_update, "learning_starts": 300, "buffer_size": 100_000}
    if options.grouped and work.algorithm != "ppo":
        # As many steps between updates as Reinforge takes, and then as many updates at once.
        settings |= {"train_freq": work.rollout, "gradient_steps": work.rollout // work.steps_per_update}
        chunk = 512
    if work.algorithm == "dqn":
        settings |= {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05}
    if work.lstm:
        from sb3_contrib import RecurrentPPO

        algorithm, policy, network["lstm_hidden_size"] = RecurrentPPO, "MlpLstmPolicy", work.lstm
    model = algorithm(policy, envs, batch_size=work.minibatch, policy_kwargs=network, seed=0, **settings)

    def advance():
        before = model.num_timesteps
        model.learn(chunk, reset_num_timesteps=False)
        return model.num_timesteps - before

    return advance


def sb3(work, options):
    import stable_baselines3

    return baselines(work, options, stable_baselines3)


def sbx(work, options):
    import sbx as library

    return baselines(work, options, library)


def rllib(work, options):
    # Without this file and these variables, Ray queries cloud metadata addresses and binds the LAN address.
    (options.folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {
        "HOME": str(options.folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    chunk = work.envs * work.rollout
    network = DefaultModelConfig(fcnet_hiddens=list(work.hidden), fcnet_activation="tanh", vf_share_layers=False)
    if work.lstm:
        network.use_lstm, network.lstm_cell_size, network.max_seq_len = True, work.lstm, 16
    algorithm = (
        PPOConfig()
        .environment(work.env)
        .env_runners(num_env_runners=options.workers, num_envs_per_env_runner=work.envs // max(options.workers, 1))
        .training(train_batch_size_per_learner=chunk, minibatch_size=work.minibatch, num_epochs=work.epochs)
        .rl_module(model_config=network)
        .build_algo()
    )

    def advance():
        algorithm.train()
        return chunk

    return advance


def rejax(work, options):
    """Its env is rewritten in JAX, and compiled together with the trainer."""
    import jax
    from rejax import PPO

    rows = work.envs * work.rollout
    chunk = 50 * rows
    sizes = {"num_envs": work.envs, "num_steps": work.rollout, "num_minibatches": rows // work.minibatch}
    network = {"hidden_layer_sizes": work.hidden, "activation": "tanh"}
    algorithm = PPO.create(
        env=work.env, num_epochs=work.epochs, total_timesteps=chunk, eval_freq=chunk, agent_kwargs=network, **sizes
    )
    train = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)

    def advance():
        jax.block_until_ready(train(jax.random.PRNGKey(0)))
        return chunk

    return advance


def rltools(work, options):
    """A trainer in C++, which is compiled for the workload's sizes at its first use. It needs g++ and OpenBLAS."""
    os.environ["OPENBLAS_NUM_THREADS"] = str(options.threads or 1)
    import gymnasium as gym
    import rltools as library

    def rescaled_env():
        return gym.wrappers.RescaleAction(make_env(work), -1, 1)

    settings = {
        "interface_name": f"{work.algorithm}_{work.env.partition('-')[0]}",
        "enable_evaluation": False,
        "ACTOR_HIDDEN_DIM": work.hidden[0],
        "CRITIC_HIDDEN_DIM": work.hidden[0],
        "EPISODE_STEP_LIMIT": gym.spec(work.env).max_episode_steps,
        "STEP_LIMIT": 10**7,
    }
    if work.algorithm == "ppo":
        settings |= {
            "N_ENVIRONMENTS": work.envs,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": work.rollout,
            "N_EPOCHS": work.epochs,
            "BATCH_SIZE": work.minibatch,
            "NORMALIZE_OBSERVATIONS": True,
        }
        calls, chunk = 1, work.envs * work.rollout
    else:
        settings |= {
            "ACTOR_BATCH_SIZE": work.minibatch,
            "CRITIC_BATCH_SIZE": work.minibatch,
            "REPLAY_BUFFER_CAP": 100_000,
        }
        calls = chunk = 256
    state = getattr(library, work.algorithm.upper())(rescaled_env, **settings).State(0)

    def advance():
        for _ in range(calls):
            state.step()
        return chunk

    return advance


LIBRARIES = {
    "reinforge": reinforge,
    "env": env_alone,
    "rejax": rejax,
    "rllib": rllib,
    "rltools": rltools,
    "sb3": sb3,
    "sbx": sbx,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--threads", type=int, default=0, help="PyTorch or BLAS threads; 0 leaves the default")
    parser.add_argument(
        "--workers",
        type=lambda it: it if it == "auto" else int(it),
        default=0,
        help="env processes, or auto for reinforge; sb3 and sbx start one for each env",
    )
    parser.add_argument("--grouped", action="store_true", help="sb3, sbx: several gradient steps in each call")
    parser.add_argument("--runners", type=int, default=0, help="reinforge: Ray runners")
    parser.add_argument("--bfloat16", action="store_true", help="reinforge: its precision")
    options = parser.parse_args()
    if options.threads and options.library != "rltools":
        import torch

        torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as options.closing:
        options.folder = Path(folder)
        advance = LIBRARIES[options.library](WORKLOADS[options.workload], options)
        advance()
        first_update = time.perf_counter() - STARTED
        # Compiling, and the first checks of captured steps, are not the steady state.
        warm = time.perf_counter() + options.seconds / 2
        advance()
        while time.perf_counter() < warm:
            advance()
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < options.seconds:
            steps += advance()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"steps_per_second": steps / elapsed, "first_update": first_update, "megabytes": megabytes}))


if __name__ == "__main__":
    main()
