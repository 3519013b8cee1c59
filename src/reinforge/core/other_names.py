"""What to tell a user who gives a setting by its name in Stable-Baselines3."""

_RENAMED = {
    "n_steps": "algorithm.rollout_length",
    "batch_size": "algorithm.minibatch_size",
    "n_epochs": "algorithm.epochs",
    "vf_coef": "algorithm.value_coef",
    "clip_range_vf": "algorithm.value_clip_range",
    "normalize_advantage": "algorithm.normalize_advantages",
    "buffer_size": "algorithm.replay_capacity",
    "learning_starts": "algorithm.warmup_steps",
    "n_critics": "algorithm.critics",
    "n_quantiles": "algorithm.quantiles",
    "top_quantiles_to_drop_per_net": "algorithm.dropped_quantiles",
    "target_policy_noise": "algorithm.target_noise",
    "optimizer_class": "algorithm.optimizer",
    "optimizer_kwargs": "algorithm.optimizer, as in {name: adamw, weight_decay: 0.01}",
    "activation_fn": "network.activation, as in relu",
    "features_extractor_class": "network.encoder",
    "features_extractor_kwargs": "network.encoder, as in {name: my_module:Encoder, width: 32}",
    "share_features_extractor": "algorithm.shared_critic in PPO and A2C. Other critics never share layers",
    "ortho_init": "network.initialization, which is orthogonal or pytorch",
    "log_std_init": "network.distribution, as in {name: gaussian, log_std: -1}",
    "lstm_hidden_size": "network.memory_size, with network.memory=lstm",
    "n_envs": "num_envs",
    "wrapper_class": "wrappers",
    "total_timesteps": "steps",
    "n_timesteps": "steps",
    "env_kwargs": "env_args",
    "env_wrapper": "wrappers",
    "verbose": "log_level",
    "policy_kwargs": "network",
    "net_arch": "network.hidden. For dict(pi=A, vf=B) or qf=B, set network.hidden=A and network.critic.hidden=B",
    "ent_coef": "algorithm.entropy_coef. For 'auto', leave it out: SAC then learns it",
    "target_update_interval": "algorithm.target_update_every, which counts gradient steps",
    "train_freq": "algorithm.rollout_length",
    "gradient_steps": "algorithm.steps_per_update, which is train_freq * n_envs / gradient_steps",
    "use_rms_prop": "algorithm.optimizer=rmsprop",
    "replay_buffer_class": "algorithm.her=true, in place of HerReplayBuffer",
    "replay_buffer_kwargs": "algorithm.her, as in {strategy: future, ratio: 0.8}",
    "n_sampled_goal": "algorithm.her.ratio, which is n / (n + 1)",
    "goal_selection_strategy": "algorithm.her.strategy",
    "action_noise": "algorithm.exploration, as in {name: gaussian, scale: 0.1}",
    **dict.fromkeys(
        ["exploration_fraction", "exploration_initial_eps", "exploration_final_eps"],
        "algorithm.exploration, as in {name: epsilon_greedy, epsilon: {start: 1, end: 0.05, until: 0.1}}",
    ),
}
_OTHERS = {
    "n_steps": "In DQN, SAC and TD3 it is algorithm.n_step.",
    "use_sde": "Reinforge has no gSDE. For smooth exploration, try algorithm.exploration=ornstein_uhlenbeck with TD3.",
    "tensorboard_log": "Every run writes TensorBoard's files into its own folder.",
}


def hint_for(name: object) -> str | None:
    """Returns what to use in place of a setting of Stable-Baselines3, or None for any other name."""
    hints = []
    if name in _RENAMED:
        hints.append(f"Stable-Baselines3's {name} is {_RENAMED[name]}.")
    if name in _OTHERS:
        hints.append(_OTHERS[name])
    return " ".join(hints) or None
