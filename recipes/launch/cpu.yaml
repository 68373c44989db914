# DDP on two CPU processes, for trying a launch out. MULTI_GPU is right: it is the only type that starts several
# processes without MPI. On a machine that has GPUs, add --use_cpu after the recipe's name.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
