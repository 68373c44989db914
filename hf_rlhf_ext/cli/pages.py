"""What `--help` prints for the RL commands: one page of the main flags. It imports nothing, so it shows at once."""

_REWARDS = """\
  --reward_funcs FILE.py:NAME ...   functions that score completions
  --reward_model_name_or_path ...   reward models
  --reward_weights W ...            a weight for each reward
  --reward_reach R ...              which tokens each reward credits: all, part, span, total or a discount
  --dense_by UNIT ...               make each reward dense by word, sentence, line, paragraph or turn
  --text_environment NAME           an environment to play in: file.py:name, gem:ID or textarena:ID"""
_RUN = """\
Memory and speed
  --use_peft, --load_in_8bit, --load_in_4bit    LoRA, also on quantised weights
  --per_device_train_batch_size N, --gradient_accumulation_steps N
  --use_vllm                        sample with vLLM

The run
  --output_dir FOLDER, --seed N, --report_to NAME, --log_completions
  --resume_from_checkpoint true     go on from the last whole checkpoint
  --push_to_hub, --hub_model_id ID  upload the model and its card, and no prompts or completions
  --config FILE.yaml                read any of the settings from a file

--help-all lists every setting."""
_TRL_DATA = """\
  --model_name_or_path MODEL        a Hub id or a folder
  --dataset_name NAME               read by load_dataset; or --dataset SOURCE ..., for files in any format
  --eval_share FRACTION             hold out rows for the final table, if the data has no test split"""

PAGES = {
    "ppo": f"""\
hf-rlhf-ext ppo: PPO on your prompts, with your rewards. With no flags it learns sums.
For GRPO, use hf-rlhf-ext grpo. hf-rlhf-ext check tries the rewards without training.

What to train
  --model_name_or_path MODEL        a Hub id or a folder
  --dataset SOURCE ...              files or Hub ids with prompts
  --system_prompt TEXT              a system message for each prompt that has none
{_REWARDS}

The algorithm
  --num_generations N               completions for each prompt
  --num_rollouts N                  completions sampled between rounds of updates
  --num_ppo_epochs N                passes over those completions
  --total_episodes N                completions to train on in all; or give --max_steps
  --learning_rate RATE, --kl_coef COEFFICIENT
  --max_completion_length N, --temperature T

{_RUN}""",
    "grpo": f"""\
hf-rlhf-ext grpo: GRPO, with the flags, YAML and defaults of `trl grpo`.
hf-rlhf-ext check grpo takes the same flags, and tries the rewards without training.

What to train
{_TRL_DATA}
{_REWARDS}

The algorithm
  --num_generations N               completions for each prompt: a group
  --generation_batch_size N         completions sampled between rounds of updates
  --num_iterations N                passes over those completions
  --refill_groups N                 up to N more rounds of sampling, to replace groups with zero advantage
  --loss_type NAME, --importance_sampling_level LEVEL, --scale_rewards HOW
  --learning_rate RATE, --beta COEFFICIENT, --max_steps N
  --max_completion_length N, --temperature T

{_RUN}""",
    "rloo": f"""\
hf-rlhf-ext rloo: RLOO, with the flags, YAML and defaults of `trl rloo`.
hf-rlhf-ext check rloo takes the same flags, and tries the rewards without training.

What to train
{_TRL_DATA}
{_REWARDS}

The algorithm
  --num_generations N               completions for each prompt; each is compared with the mean of the others
  --generation_batch_size N         completions sampled between rounds of updates
  --num_iterations N                passes over those completions
  --learning_rate RATE, --beta COEFFICIENT, --max_steps N
  --max_completion_length N, --temperature T

{_RUN}""",
    "check": f"""\
hf-rlhf-ext check [ppo|grpo|rloo] FLAGS: try a run's rewards, without training.

It samples about 32 completions, and shows their scores, the tokens that get the credit,
and any cheap answer that would beat them. It takes all flags of the command that is named.
With none named, they are those of the first of the three that takes them.

What to check
  --model_name_or_path MODEL        a Hub id or a folder
  --dataset SOURCE ...              files or Hub ids with prompts
{_REWARDS}
  --num_generations N, --max_completion_length N, --temperature T
  --config FILE.yaml                read any of the settings from a file

--help-all lists every setting.""",
}
