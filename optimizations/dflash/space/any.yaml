draft.block:
  choices: [3, 4, 6, 8, 12]
  when: {draft.kind: [dflash, mtp], model.synthetic: [false]}
draft.vocab:
  choices: [16384, 32768, 65536, 131072]
  when: {draft.kind: [dflash, mtp], model.synthetic: [false]}
draft.residency:
  choices: [persistent, request]
  when: {draft.kind: [dflash, mtp]}
  trades: memory
