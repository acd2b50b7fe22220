# CodeI/O's two stages: predicting inputs and outputs, then general instructions.
# Copy this file beside the output of `moemix codeio build ... --server URL --model NAME --out codeio`.
out: runs/codeio
model: Qwen/Qwen3-0.6B-Base # ours
sets:
  codeio: {source: codeio/codeio.jsonl, group_field: function_id}
  codeio-plus: {source: codeio/codeio_plus.jsonl, group_field: function_id}
  general: instructions/general.jsonl # yours: any general instruction set
arms:
  stage-2-only: &second {data: general, train: {max_steps: 700, lr: 3e-5, schedule: cosine, final_lr: 1e-6}}
  codeio: [{data: codeio, train: &first {epochs: 1, lr: 1e-5, schedule: constant}}, *second]
  codeio-plus: [{data: codeio-plus, train: *first}, *second]
compare: [[codeio-plus, codeio]]
# The paper gives each stage's length and rates. The batch, the sequence length and the warm-up are ours.
train: {seq_len: 4096, batch_size: 1024, warmup: 0.03}
seeds: [0, 1, 2] # ours
eval:
  generate: true
  tasks: # our choice
    - {name: codeio, source: codeio/held_out.jsonl}
    - cruxeval_input
    - cruxeval_output
    - gsm8k
    - math
    - bbh
    - mmlu_math
