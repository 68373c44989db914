# DeepSpeed ZeRO-3: the weights are split too. PPO gathers them once for each rollout.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: auto  # one for each GPU
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
