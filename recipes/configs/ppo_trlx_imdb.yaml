# trlx's IMDB run with dense rewards. It is meant for a GPU:
#   python recipes/ppo_imdb.py --config recipes/configs/ppo_trlx_imdb.yaml
model_name_or_path: lvwerra/gpt2-imdb
reward_model: lvwerra/distilbert-imdb
reward: trlx
dataset:
  - {path: stanfordnlp/imdb, split: train}
  - {path: stanfordnlp/imdb, split: test}
prompt_template: "{prompt}"
eval_prompts: ["I don't know much about Hungarian underground"]
eval_episodes: 256

total_episodes: 80000  # 10,000 steps
num_rollouts: 128
per_device_train_batch_size: 32
num_ppo_epochs: 4
num_layers_unfrozen: 2
train_attention_only: false
max_completion_length: 40
temperature: 1.0
top_k: 0
top_p: 1.0

learning_rate: 3.0e-5
critic_learning_rate: 3.0e-5
adam_beta1: 0.9
adam_beta2: 0.95
lr_scheduler_type: constant
warmup_steps: 0

kl_coef: 0.001
kl_target: null
gamma: 1.0
lam: 0.95
cliprange: 0.2
cliprange_value: 0.2
vf_coef: 1.0
detach_critic: false
cliprange_reward: 10
center_rewards: false

eval_strategy: steps
eval_steps: 100
logging_steps: 16
save_steps: 1000
