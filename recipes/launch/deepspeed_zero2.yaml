# DeepSpeed ZeRO-2: gradients and optimiser state are split across the GPUs of this machine.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: auto  # one for each GPU
deepspeed_config:
  zero_stage: 2
