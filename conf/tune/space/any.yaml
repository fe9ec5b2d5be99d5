kv.type:
  choices: [f16, q8_0, q4_0, tq3_0]
  when: {tune.lossy: [true]}
  trades: quality
  exact: {kv.type: [f16, null], kv.key_type: [f16, null], kv.value_type: [f16, null]}

batch.tokens:
  choices: [256, 512, 2048, 4096]
  unless: {tune.workload: [chat, code]} # their prompts fit in one chunk of any of these sizes
  trades: memory

# These three help only where conversations return for further turns, and outgrow the prefix cache.
kv.context:
  choices: [65536, 131072]
  unless: {tune.workload: [chat, code, long-context]}
  trades: memory
prefix_cache.ram_gb:
  choices: [8]
  unless: {tune.workload: [chat, code, long-context]}
  trades: memory
prefix_cache.min_tokens:
  choices: [128, 512]
  unless: {tune.workload: [chat, code, long-context]}
  trades: memory

# This applies to a model that is split by layers.
split.shift:
  choices: [-4, -2, -1, 1, 2, 4]
  unless: {split.devices: [""]}
  trades: memory

# This applies if the CPU computes layers or experts beside the main device.
split.threads:
  choices: [0.9, 0.75, 0.5]
  relative: true

# These apply to expert offload.
experts.resident:
  choices: [1, 0.9, 0.8, 0.6]
  relative: true
  when: {experts.offload: [true]}
  trades: memory
experts.stream_tokens:
  choices: [0, 4, 16, 32]
  when: {experts.device: [cpu], hardware.backend: [cuda, hip]}

# With experts.device, the placement is fixed by default, and these have no effect.
experts.cache:
  choices: [0, 0.25, 0.5, 1]
  when: {experts.offload: [true], experts.device: [null]}
experts.moves:
  choices: [4, 64]
  when: {experts.offload: [true], experts.device: [null]}
experts.interval:
  choices: [8, 128]
  when: {experts.offload: [true], experts.device: [null]}
