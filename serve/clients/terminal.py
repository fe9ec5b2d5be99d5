"""A conversation in the terminal, with the engine in this process."""

import sys
from collections.abc import Sequence
from contextlib import closing
from itertools import chain

from luce.engine.scheduling.scheduler import Scheduler
from luce.progress import notice
from luce.serve.chat.compression import compressed
from luce.serve.chat.conversation import Conversation, Message
from luce.serve.chat.images import marker_of
from luce.serve.http.errors import ContextOverflow
from luce.serve.images.processed import ProcessedImage
from luce.serve.model import Model, Options
from luce.serve.output.events import Closed, Delta, End, FinishReason, Kind
from luce.serve.output.generation import as_message


class Chat:
    def __init__(self, model: Model, scheduler: Scheduler, context: int, images: Sequence[ProcessedImage] = ()) -> None:
        """`images` come before the text of the first message."""
        self._images = {marker_of(image): image for image in images}
        self._unsent_markers = "".join(map(marker_of, images))
        self._model, self._scheduler, self._context = model, scheduler, context
        self._history: list[Message] = []

    def converse(self) -> None:
        import readline  # noqa: F401 (gives input() line editing, and lines longer than the terminal's buffer)

        notice("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves.")
        while True:
            try:
                line = input("> ").strip()
            except EOFError:
                print()
                return
            try:
                if line == "/clear":
                    self._history, self._unsent_markers = [], ""
                elif line:
                    self.answer(line)
            except KeyboardInterrupt:
                print()
            except ContextOverflow as error:
                notice(f"{error} /clear forgets the earlier turns.")

    def answer(self, prompt: str) -> None:
        """Reasoning goes to standard error, so that a pipe gets the answer alone."""
        messages = [*self._history, Message("user", self._unsent_markers + prompt)]
        prompt_in_full = self._model.chat_prompt(Conversation(messages, images=self._images))
        shortened = compressed(self._model, prompt_in_full, self._context, self._scheduler.rankings)
        generation = self._model.generation(shortened, Options(), self._context)
        with closing(generation.run(self._scheduler)) as steps:
            for event in chain.from_iterable(steps):
                match event:
                    case Delta(part, text):
                        print(text, end="", flush=True, file=sys.stderr if part.kind is Kind.REASONING else sys.stdout)
                    case Closed(part) if part.kind is Kind.REASONING:
                        notice("\n")
                    case End():
                        print(flush=True)
                        notice(_summary(event))
                        self._history, self._unsent_markers = [*messages, as_message(event)], ""
                        return


def _summary(end: End) -> str:
    timings = end.timings
    limit = "the context" if end.filled_context else "generate.max_tokens"
    cut = f"; cut short by {limit}" if end.finish_reason is FinishReason.LENGTH else ""
    dropped = f" (PFlash dropped {timings.dropped_n})" if timings.dropped_n else ""
    return (
        f"Prefilled {timings.prompt_n} tokens{dropped} at {timings.prompt_per_second:.0f}/s, "
        f"generated {timings.predicted_n} at {timings.predicted_per_second:.1f}/s{cut}."
    )
