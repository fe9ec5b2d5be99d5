"""Scores a small multiple-choice task with lm-evaluation-harness, through /v1/completions and through transformers.

Install `lm-eval[api,hf]`, start `luce serve model=smollm2-135m`, and run this file with the server's URL.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first choice is the right one.
QUESTIONS = [
    ("What is the capital of Spain?", "Madrid", "Lisbon", "Rome", "Oslo"),
    ("Which planet is closest to the Sun?", "Mercury", "Venus", "Mars", "Neptune"),
    ("What is 7 times 8?", "56", "54", "64", "48"),
    ("What do bees make?", "honey", "milk", "silk", "paper"),
    ("Which gas do plants take in for photosynthesis?", "carbon dioxide", "oxygen", "helium", "nitrogen"),
    ("Which sign stands for the euro?", "€", "£", "¥", "$"),
    ("How is Tokyo written in Japanese?", "東京", "大阪", "北京", "京都"),
    ("Which emoji shows a cat?", "🐱", "🐶", "🚗", "🍎"),
    ("What is the German word for street?", "Straße", "Brücke", "Löffel", "Käse"),
    ("Which keyword defines a function in Python?", "def", "func", "fn", "sub"),
    ("How many legs does a spider have?", "eight", "six", "four", "ten"),
    ("Which ocean is the largest?", "the Pacific Ocean", "the Atlantic Ocean", "the Indian Ocean", "the Arctic Ocean"),
    ("At how many degrees Celsius does water freeze?", "0", "32", "100", "-40"),
    ("Who wrote Hamlet?", "William Shakespeare", "Jane Austen", "Charles Dickens", "Homer"),
    ("What is the opposite of ancient?", "modern", "old", "heavy", "distant"),
    ("Which metal is liquid at room temperature?", "mercury", "iron", "gold", "copper"),
    ("Which organ pumps blood?", "The heart.", "The liver.", "The lung.", "The kidney."),
    ("What colour do blue and yellow paint make?", "Green.", "Purple.", "Orange.", "Brown."),
    ("Which day follows Friday?", "Saturday.", "Thursday.", "Sunday.", "Monday."),
    ("What is the square root of 81?", "9", "8", "7", "18"),
]


def score(task, model, arguments):
    """Returns the accuracy, and each choice's log-likelihood and whether it is the greedy text."""
    results = lm_eval.simple_evaluate(model, arguments, tasks=[dict(task)], bootstrap_iters=0, device="cpu")
    samples = sorted(results["samples"]["quiz"], key=lambda sample: sample["doc_id"])
    return results["results"]["quiz"]["acc,none"], np.array([sample["filtered_resps"] for sample in samples], float)


def main(url):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "quiz.json"
        data.write_text(json.dumps([{"question": question, "choices": choices} for question, *choices in QUESTIONS]))
        task = {
            "task": "quiz",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        }
        served = {"model": MODEL, "base_url": f"{url}/v1/completions", "batch_size": 8}
        accuracy, ours = score(task, "local-completions", served)
        expected_accuracy, theirs = score(task, "hf", {"pretrained": MODEL, "dtype": "float32", "batch_size": 8})
    errors = np.abs(ours - theirs)[..., 0]
    same_answers = (ours[..., 0].argmax(1) == theirs[..., 0].argmax(1)).sum()
    print(f"accuracy: luce {accuracy:.2f}, transformers {expected_accuracy:.2f}")
    print(f"same answer: {same_answers} of {len(ours)}")
    print(f"same greedy flag: {(ours == theirs)[..., 1].sum()} of {errors.size}")
    print(f"log-likelihood error: mean {errors.mean():.4f}, max {errors.max():.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
