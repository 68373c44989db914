# DDP: a whole copy of the model on each GPU of this machine. --num_processes uses fewer.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: auto  # one for each GPU
