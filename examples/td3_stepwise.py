"""Drive TD3 from your own loop."""

import argparse

import gymnasium as gym

from rl_training import TD3Agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=100)

if __name__ == "__main__":
    env = gym.make("Pendulum-v1")
    agent = TD3Agent(
        state_dim=3,
        action_dim=1,
        policy_net_architecture=(64, 64),
        q_net_architecture=(64, 64),
        actor_lr=1e-3,
        action_low=env.action_space.low,
        action_high=env.action_space.high,
        seed=0,
    )
    for episode in range(parser.parse_args().episodes):
        action, total = agent.start(env.reset(seed=episode)[0]), 0.0
        while True:
            state, reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated:
                agent.end(reward)
                break
            if truncated:  # only a time limit, so the last state still has a value
                agent.truncate(reward, state)
                break
            action = agent.step(reward, state)
        print(f"episode {episode}: {total:.0f}")
