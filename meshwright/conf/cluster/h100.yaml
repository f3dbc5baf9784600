# Nodes of eight H100-80GB SXM on NVSwitch, with a 400 Gb/s InfiniBand port for each GPU.
name: h100
devices_per_node: 8
compute_capability: 9.0
memory_gib: 80
tflops_16bit: 989
tflops_fp32: 67
memory_gb_per_s: 3350
link_gb_per_s: 450
link_latency_us: 5
network_gb_per_s: 50
network_latency_us: 10
# Assumed: no H100 step time was fitted. Its products stay further from their peak than an A100's.
compute_efficiency: 0.75
bandwidth_efficiency: 0.9
