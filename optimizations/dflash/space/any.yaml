draft.block:
  choices: [4, 6, 8, 12]
  when: {draft.kind: [dflash], model.synthetic: [false]}
draft.residency:
  choices: [persistent, request]
  when: {draft.kind: [dflash]}
  trades: memory
