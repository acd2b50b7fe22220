# Which programming language helps most?
# "On Code-Induced Reasoning in LLMs". Copy this file beside the output of
# `moemix instructions ... --size 120000 --out instructions`.
out: runs/languages
model: Qwen/Qwen3-0.6B-Base # the paper used five families, from 0.6B to 8B; list several under `models`
sets: {code: {source: instructions/code.jsonl, group_field: task_id}}
arms: # each language has a tenth of the samples
  all: code
  all-tenth: {data: code, samples: 12k} # ours: tells the language from the amount
  python: {data: {set: code, where: {language: python}}}
  javascript: {data: {set: code, where: {language: javascript}}}
  typescript: {data: {set: code, where: {language: typescript}}}
  java: {data: {set: code, where: {language: java}}}
  c: {data: {set: code, where: {language: c}}}
  cpp: {data: {set: code, where: {language: cpp}}}
  csharp: {data: {set: code, where: {language: csharp}}}
  go: {data: {set: code, where: {language: go}}}
  rust: {data: {set: code, where: {language: rust}}}
  php: {data: {set: code, where: {language: php}}}
  untuned: []
compare: # each language against as many samples of all ten, beside the paper's comparison with `all`
  - [python, all-tenth]
  - [javascript, all-tenth]
  - [typescript, all-tenth]
  - [java, all-tenth]
  - [c, all-tenth]
  - [cpp, all-tenth]
  - [csharp, all-tenth]
  - [go, all-tenth]
  - [rust, all-tenth]
  - [php, all-tenth]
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
