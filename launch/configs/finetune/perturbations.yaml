# Which property of code helps reasoning?
# "On Code-Induced Reasoning in LLMs". Copy this file beside the output of
# `moemix instructions ... --size 120000 --out instructions`.
out: runs/perturbations
model: Qwen/Qwen3-0.6B-Base # the paper used five families, from 0.6B to 8B; list several under `models`
sets: {code: {source: instructions/code.jsonl, group_field: task_id}}
# The last six arms are written by a language model, which you name here. Or delete them.
# llm: {server: URL, model: NAME}
arms:
  code: code
  strip-whitespace: {data: {set: code, perturb: strip-whitespace}}
  rename-variables: {data: {set: code, perturb: rename-variables}}
  keywords-nonsense: {data: {set: code, perturb: keywords-nonsense}}
  keywords-foreign: {data: {set: code, perturb: keywords-foreign}}
  remove-comments: {data: {set: code, perturb: remove-comments}}
  swap-comments-local: {data: {set: code, perturb: swap-comments-local}}
  swap-comments-global: {data: {set: code, perturb: swap-comments-global}}
  enhance-comments: {data: {set: code, perturb: enhance-comments}}
  mislead-comments: {data: {set: code, perturb: mislead-comments}}
  pseudocode: {data: {set: code, perturb: pseudocode}}
  flowchart: {data: {set: code, perturb: flowchart}}
  steps: {data: {set: code, perturb: steps}}
  imaginary-language: {data: {set: code, perturb: imaginary-language}}
# The paper's. AdamW's betas (0.9, 0.999), no weight decay and clipping at 1 are ours.
train: {seq_len: 2048, epochs: 2, lr: 1e-5, schedule: cosine, warmup: 0.1, batch_size: 64}
seeds: [0, 1, 2] # ours
eval:
  generate: true
  tasks: # the paper's kinds of task; the choice of ARC, PIQA, BBH, IFEval and CodeMMLU is ours
    - arc_challenge
    - piqa
    - bbh
    - ifeval
    - gsm8k
    - hrm8k
    - mmlu_math
    - codemmlu
    # - {name: arithmetic, source: arithmetic/}
    # - {name: code_generation, source: prompts.jsonl, judges: [{server: URL, model: NAME}]}
