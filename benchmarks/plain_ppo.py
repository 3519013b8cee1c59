"""PPO for discrete actions as one would write it in plain PyTorch, with Reinforge's default networks.

It is a baseline for speed. It does without observation statistics, logs and checkpoints.
"""

import gymnasium as gym
import torch
from torch import nn


class Dice:
    """What a tensor env takes its random numbers from."""

    def __init__(self, device):
        self.device = device

    def uniform(self, shape):
        return torch.rand(shape, device=self.device)


def tensor_steps(env, count, device):
    """Yields observations, rewards and whether episodes ended, and is sent actions. Nothing leaves the device."""
    dice = Dice(device)
    state = env.initial_state(count, dice)
    age = torch.zeros(count, device=device)
    reward = done = None
    while True:
        action = yield env.observe(state), reward, done
        state, reward, terminated = env.transition(state, action, dice)
        done = terminated | (age + 1 >= env.max_steps)
        age = torch.where(done, 0, age + 1)
        fresh = env.initial_state(count, dice)
        state = {name: torch.where(done[:, None], fresh[name], values) for name, values in state.items()}


def gym_steps(make_env, count, device):
    """Does the same for Gymnasium's envs."""
    envs = gym.vector.SyncVectorEnv([make_env] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    action = yield torch.as_tensor(envs.reset(seed=0)[0], device=device), None, None
    while True:
        observation, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        results = observation, reward.astype("float32"), terminated | truncated
        action = yield [torch.as_tensor(values, device=device) for values in results]


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self, shape, actions):
        super().__init__()
        self.cnn = None
        if len(shape) == 1:
            self.actor, self.critic = mlp(shape[0], actions), mlp(shape[0], 1)
        else:
            layers = [nn.Conv2d(shape[0], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()]
            self.cnn = nn.Sequential(*layers)
            self.actor, self.critic = nn.Linear(512, actions), nn.Linear(512, 1)

    def forward(self, observation):
        features = self.cnn(observation / 255) if self.cnn else observation
        distribution = torch.distributions.Categorical(logits=self.actor(features), validate_args=False)
        return distribution, self.critic(features)[:, 0]


def iterations(make_env, num_envs, device, rollout_length, minibatch_size, epochs):
    """Trains without end, and yields the number of env steps and the mean reward after each iteration."""
    env = make_env()
    if isinstance(env, gym.Env):
        envs = gym_steps(make_env, num_envs, device)
    else:
        envs = tensor_steps(env, num_envs, device)
    agent = Agent(env.observation_space.shape, env.action_space.n).to(device)
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3, fused=True)
    observation = next(envs)[0]
    steps = 0
    while True:
        rows = []
        with torch.no_grad():
            for _ in range(rollout_length):
                distribution, value = agent(observation)
                action = distribution.sample()
                following, reward, done = envs.send(action)
                rows.append((observation, action, distribution.log_prob(action), value, reward, done))
                observation = following
            next_value = agent(observation)[1]
            advantages = [0]
            for *_, value, reward, done in reversed(rows):
                advantages.append(reward + 0.99 * ~done * (next_value + 0.95 * advantages[-1]) - value)
                next_value = value
        seen, actions, log_probs, values, rewards, _ = map(torch.cat, zip(*rows, strict=True))
        advantages = torch.cat(advantages[:0:-1])
        targets = advantages + values
        for _ in range(epochs):
            for batch in torch.randperm(len(seen), device=device).split(minibatch_size):
                distribution, value = agent(seen[batch])
                ratio = (distribution.log_prob(actions[batch]) - log_probs[batch]).exp()
                advantage = advantages[batch]
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
                loss += 0.5 * (value - targets[batch]).square().mean() - 0.01 * distribution.entropy().mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
        steps += len(seen)
        # Reading a number waits for the GPU, so that a timing covers all of the work.
        yield steps, rewards.mean().item()
