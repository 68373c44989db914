# GPT-2 on six Hub datasets, each in another format:
#   python recipes/sft.py --config recipes/configs/sft_gpt2_hub.yaml
# The slices keep the largest sets from crowding out the rest.
model_name_or_path: openai-community/gpt2
dataset:
  - {path: OpenAssistant/oasst1, split: "train[:2000]"}
  - {path: OpenRLHF/preference_dataset_mixture2_and_safe_pku, split: "train[:1000]"}
  - {path: community-datasets/generics_kb, name: generics_kb_simplewiki, split: "train[:1000]"}
  - {path: routellm/gpt4_dataset, split: "train[:1000]"}
  - {path: allenai/reward-bench, split: "filtered[:1000]"}
  - {path: yoonholee/combined-preference-dataset, split: "train[:1000]"}
on_error: skip
train_size: 1000
eval_size: 200
test_size: 200
max_length: 256
learning_rate: 2.0e-5
per_device_train_batch_size: 2
per_device_eval_batch_size: 2
num_train_epochs: 3
weight_decay: 0.01
save_total_limit: 2
