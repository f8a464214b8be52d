"""A reward for TRL and verl, called here as they call it, on scripted replies.

TRL:  GRPOTrainer(..., reward_funcs=reward), with a dataset that has a column `op`
verl: reward.custom_reward_function.path=examples/reward.py, with the op as each row's ground truth
"""

import kgen_guard

reward = kgen_guard.Reward()
compute_score = reward.compute_score

if __name__ == "__main__":
    from scripted import CORRECT, OVERFLOWING

    replies = [f"Here it is:\n```python{kernel}```" for kernel in (OVERFLOWING, CORRECT)]
    print("TRL:", reward(prompts=["Write softmax."] * 2, completions=replies, op=["softmax"] * 2))
    print("verl:", compute_score(data_source="kernels", solution_str=replies[0], ground_truth="softmax"))
