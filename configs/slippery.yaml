# The lake of ppo.yaml with chance in it: an episode starts on a random cell of ice, and one move in
# ten slides sideways. For the same run without a critic, add algo.estimator=reinforce.
defaults:
  - ppo
  - _self_

exp_name: slippery
max_steps: 48
cluster: null

envs:
  lake:
    args: {map: [SSSS, SHSH, SSSH, HSSG], is_slippery: true, success_rate: 0.9}
    groups: 64
    eval_episodes: 512
    max_turns: 15

rollout:
  group_size: 1  # the episodes of a group would share their start and their slips

checkpoint:
  every: 0

algo:
  gamma: 0.8

trainer:
  schedule: linear
  warmup_steps: 0
