"""Pass a text through the frontend as if the model had written it."""

from aserve.llm.generation import Generation
from aserve.llm.reply import Reply


def reply_of(preparer, job, text, streamed=False):
    """If `streamed`, the reply is read after each token."""
    ids = preparer.tokenizer.encode(text, add_special_tokens=False, limit=100_000)
    return reply_of_ids(preparer, job, ids, streamed)


def reply_of_ids(preparer, job, ids, streamed=False):
    generation = Generation(job, preparer.tokenizer, lambda: None)
    reply = Reply(generation)
    for index, token in enumerate([*ids, job.sampling.stop_token_ids[0]]):
        if generation.add(token, 0.0, "stop" if index == len(ids) else None):
            break
        if streamed:
            reply.read()
    generation.ended = True
    reply.completion()
    return reply
