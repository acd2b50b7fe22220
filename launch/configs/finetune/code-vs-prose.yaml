# Does fine-tuning on code help reasoning more than as many samples of natural language?
# "On Code-Induced Reasoning in LLMs". Copy this file beside the output of
# `moemix instructions ... --size 120000 --out instructions`.
out: runs/code-vs-prose
model: Qwen/Qwen3-0.6B-Base # the paper used five families, from 0.6B to 8B; list several under `models`
sets:
  code: {source: instructions/code.jsonl, group_field: task_id}
  prose: instructions/prose.jsonl
arms: # equal in size: the paper has 120k samples a set, and up to 2k are held out here. 25 and 75 are ours
  prose: {data: prose, samples: 117k}
  code: {data: code, samples: 117k}
  mixed: {data: [{set: code, share: 50}, {set: prose, share: 50}], samples: 117k}
  code-25: {data: [{set: code, share: 25}, {set: prose, share: 75}], samples: 117k}
  code-75: {data: [{set: code, share: 75}, {set: prose, share: 25}], samples: 117k}
  untuned: []
compare: [[code, untuned], [mixed, untuned], [mixed, code]]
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
