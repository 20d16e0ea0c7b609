# Two CPU processes. MULTI_CPU would silently start just one unless MPI is set up, so this uses the launcher of
# MULTI_GPU, which starts both. On a machine that has GPUs, hide them: CUDA_VISIBLE_DEVICES= accelerate launch ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
