"""Play an exported policy. It needs onnxruntime and Gymnasium, but not torch or rl-training.

rl-training export --checkpoint RUN --output policy.onnx
python onnx_policy.py policy.onnx CartPole-v1
"""

import argparse

import gymnasium as gym
import numpy as np
import onnxruntime

DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(uint8)": np.uint8}


def play(path: str, env_id: str) -> float:
    policy, env = onnxruntime.InferenceSession(path), gym.make(env_id)
    inputs = {each.name: each for each in policy.get_inputs()}
    names = [each.name for each in policy.get_outputs()]
    feed = {}
    if "memory" in inputs:  # a policy with a memory begins each episode with zeros
        feed["memory"] = np.zeros((1, inputs["memory"].shape[1]), np.float32)
    obs, info = env.reset(seed=0)
    total, ended = 0.0, False
    while not ended:
        feed["obs"] = np.array([obs], DTYPES[inputs["obs"].type])  # a batch of one
        if "action_mask" in inputs:
            feed["action_mask"] = np.array([info["action_mask"]], bool)
        outputs = dict(zip(names, policy.run(None, feed), strict=True))
        if "memory" in inputs:
            feed["memory"] = outputs["next_memory"]
        obs, reward, terminated, truncated, info = env.step(outputs["action"][0])
        total, ended = total + float(reward), terminated or truncated
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Play one episode with an exported policy.")
    parser.add_argument("path")
    parser.add_argument("env_id")
    print(f"return={play(**vars(parser.parse_args()))}")
