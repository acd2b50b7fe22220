# CodeI/O's ablations, each against its two stages.
# Copy this file beside the output of `moemix codeio build ... --server URL --model NAME --out codeio`.
out: runs/codeio-ablations
model: Qwen/Qwen3-0.6B-Base # ours
sets:
  codeio: {source: codeio/codeio.jsonl, group_field: function_id}
  codeio-plus: {source: codeio/codeio_plus.jsonl, group_field: function_id}
  general: instructions/general.jsonl # yours: any general instruction set
  other: instructions/other.jsonl # yours too
  raw-code: raw_code.jsonl # `text` or `content`; leave out the files of the held-out functions
arms: # stage 1 reads all that an arm selects, so sizes differ; give each `samples` to make them equal
  codeio:
    - {data: codeio, train: &first {epochs: 1, lr: 1e-5, schedule: constant}}
    - &second {data: general, train: {max_steps: 700, lr: 3e-5, schedule: cosine, final_lr: 1e-6}}
  codeio-plus: [{data: codeio-plus, train: *first}, *second]
  stage-2-only: *second
  # Ours: one epoch of both sets, at the second stage's rates.
  one-mixed-stage: {data: [codeio, general], train: {epochs: 1, lr: 3e-5, schedule: cosine, final_lr: 1e-6}}
  input-only: [{data: {set: codeio, where: {kind: input}}, train: *first}, *second]
  output-only: [{data: {set: codeio, where: {kind: output}}, train: *first}, *second]
  wrong-dropped: [{data: {set: codeio, where: {correct: true}}, train: *first}, *second]
  raw-code: [{data: raw-code, train: *first}, *second]
  other-instructions: [{data: other, train: *first}, *second]
  # The two amounts are ours.
  quarter-of-functions: [{data: {set: codeio, where: {function_rank: "< 0.25"}}, train: *first}, *second]
  two-pairs: [{data: {set: codeio, where: {pair: "< 2"}}, train: *first}, *second]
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
