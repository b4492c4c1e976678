"""An agent that knows nothing of roll. It asks two questions in one conversation."""

import random

ANIMALS = ["cat", "dog", "horse", "cow", "fox", "bear", "lion", "duck", "wolf", "sheep"]
THINGS = ["table", "chair", "lamp", "door", "cup", "book", "car", "clock", "pen", "boat"]


async def solve(client, seed):
    dice = random.Random(seed)
    animal, thing = dice.choice(ANIMALS), dice.choice(THINGS)
    first, second = dice.sample([animal, thing], 2)
    questions = {f"Which is an animal: {first} or {second}?": animal, "And which is not?": thing}
    messages, reward = [{"role": "system", "content": "Answer in one word."}], 0.0
    for question, answer in questions.items():
        messages.append({"role": "user", "content": question})
        completion = await client.chat.completions.create(model="any", messages=messages)
        messages.append(reply := completion.choices[0].message)
        reward += 0.5 * (reply.content.strip(" .").lower() == answer)
    return reward
