"""What `--help` prints for the RL commands: a page, at once, with what matters first."""

_REWARDS = """\
  --reward_funcs FILE.py:NAME ...   functions that score completions
  --reward_model_name_or_path ...   reward models
  --reward_weights W ...            one for each reward
  --reward_reach R ...              which tokens get its credit: all, part, span, total or a discount
  --dense_by BY ...                 make it dense by word, sentence, line, paragraph or turn
  --text_environment NAME           answers and scores each turn: file.py:name, gem:ID or textarena:ID"""
_RUN = """\
Memory and speed
  --use_peft, --load_in_8bit, --load_in_4bit    LoRA, also on quantised weights
  --per_device_train_batch_size N, --gradient_accumulation_steps N
  --use_vllm                        sample with vLLM

The run
  --output_dir FOLDER, --seed N, --report_to NAME, --log_completions
  --resume_from_checkpoint true     go on from the last whole checkpoint
  --config FILE.yaml                any of the settings

--help-all lists every setting."""

PAGES = {
    "ppo": f"""\
hf-rlhf-ext ppo: RL on your prompts, with your rewards. With no flags it learns sums.
hf-rlhf-ext check takes the same flags, and tries the rewards without training.

What to train
  --model_name_or_path MODEL        a Hub id or a folder
  --dataset SOURCE ...              files or Hub ids with prompts
  --system_prompt TEXT
{_REWARDS}

The algorithm
  --advantage_estimator NAME        gae (PPO with a critic; the default), grpo or rloo
  --num_generations N               completions for each prompt. grpo and rloo need several; 8 is usual
  --num_rollouts N                  completions between rounds of updates
  --num_ppo_epochs N                passes over each rollout
  --total_episodes N                the run's length; or --max_steps
  --learning_rate RATE, --kl_coef PRICE
  --max_completion_length N, --temperature T

{_RUN}""",
    "grpo": f"""\
hf-rlhf-ext grpo: GRPO, with the flags, YAML and defaults of `trl grpo`.

What to train
  --model_name_or_path MODEL        a Hub id or a folder
  --dataset_name NAME               read by load_dataset; or --dataset SOURCE ..., for files in any format
{_REWARDS}

The algorithm
  --num_generations N               completions for each prompt
  --generation_batch_size N         completions between rounds of updates
  --num_iterations N                passes over them
  --refill_groups N                 most extra rounds of sampling, for groups that teach nothing
  --loss_type NAME, --importance_sampling_level LEVEL, --scale_rewards HOW
  --learning_rate RATE, --beta WEIGHT, --max_steps N
  --max_completion_length N, --temperature T

{_RUN}""",
}
PAGES["check"] = PAGES["ppo"]
