# Choices beyond the hardware's limits cost nothing: the planner rejects them before any compiler runs.
kernels.gpu.small_m.min_tiles: [4, 8, 14]
kernels.gpu.small_m.max_tiles: [8, 12, 18]
kernels.gpu.small_m.max_warps: [8, 12, 18]
kernels.gpu.small_m.blocks_per_sm: [1, 2, 4]
kernels.gpu.small_m.shared_kib: [32, 48, 64, 96, 108, 144, 180]
kernels.gpu.small_m.codebook_kib: [0, 16, 32, 64]
kernels.gpu.small_m.balanced_tokens: [24, 32, 64]
kernels.gpu.small_m.barrier_accumulators: [12, 32, 128]
kernels.gpu.small_m.min_stages: [2, 3]
kernels.gpu.small_m.prefetch_kib:
  choices: [32, 64, 0]
  when: {hardware.dependent_launch: [false]}
kernels.gpu.small_m.prefetch_in_flight_kib:
  choices: [16, 64, 0]
  when: {hardware.dependent_launch: [true]}
kernels.gpu.small_m.evict_first: [true, false]
kernels.gpu.fusion.prologue_kib: [0, 32, 128]
kernels.gpu.fusion.delta_net: [true, false]
kernels.gpu.fusion.gate_epilogue: [true, false]
kernels.gpu.fusion.swiglu_epilogue: [true, false]
kernels.gpu.attention.run_tiles: [1, 2, 4]
kernels.gpu.large_m.barrier_accumulators: [32, 128]
kernels.gpu.large_m.n_warps: [2, 4, 8]
kernels.gpu.large_m.m_warps: [1, 2, 4]
kernels.gpu.large_m.warp_tiles: [1, 2]
kernels.gpu.large_m.warp_m: [16, 32, 64]
kernels.gpu.large_m.stages: [2, 3]
kernels.gpu.attention.splits: [8, 16, 32]
kernels.gpu.attention.decode_tokens: [8, 32, 64]
kernels.gpu.attention.decode.dim_warps: [1, 2, 4]
kernels.gpu.attention.prefill.query_warps: [3, 4, 6, 8]
kernels.gpu.attention.prefill.dim_warps: [1, 2]
kernels.gpu.attention.transposed.max_queries: [96, 128, 144]
kernels.gpu.attention.transposed.stages: [1, 2, 3]
kernels.gpu.warpgroup.min_tokens: [24, 32, 48]
# w8a8.min_tokens is not searched: turning the W8A8 GEMM on or off moves the logits by more than tune.tolerance.
kernels.gpu.w8a8.block_n: [128, 160]
kernels.gpu.recurrence.warps: [2, 4, 8]
kernels.gpu.recurrence.columns: [1, 2, 4]
kernels.gpu.chunks.warps: [2, 4, 8]
kernels.gpu.norm_warps: [5, 10, 20]
kernels.gpu.elementwise_warps: [2, 4, 8]

# More host memory for experts may spare each pass its reads from disk. Less leaves more for the file's page cache.
experts.host_gb:
  choices: [1, 0.85, 0.7, 0.4]
  relative: true
  when: {experts.offload: [true], hardware.unified_memory: [false]}
  trades: memory
