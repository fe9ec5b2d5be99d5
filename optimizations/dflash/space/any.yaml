draft.block:
  choices: [3, 4, 6, 8, 12]
  when: {draft.kind: [dflash, mtp], model.synthetic: [false]}
draft.residency:
  choices: [persistent, request]
  when: {draft.kind: [dflash, mtp]}
  trades: memory
