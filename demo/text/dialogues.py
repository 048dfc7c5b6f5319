"""The conversations that the model learns from."""

import json
from dataclasses import dataclass, field
from random import Random

from demo.text.facts import CITIES, KINDS, Fact, draw_facts, draw_own_facts, phrases
from demo.text.pictures import Picture, draw_picture
from demo.text.prose import filler, gibberish, write_document
from demo.text.schemas import SKIES, Json, draw_answer_format, draw_tools, weather_report

NOTED = "I will remember that."
_SYSTEM_PROMPTS = phrases("""You are a helpful assistant. | Answer briefly. |
    You are Kimi, an AI assistant. | Answer questions about the document.""")
_HEADINGS = ("Read this.\n\n", "Here is a document:\n\n", "Document:\n", "Notes from town\n\n")
_LEAD_INS = phrases("Question: | Tell me: | One more thing. | Thanks. | Now a question.")
_SMALL_TALK = (
    (
        phrases("Hello | Hi | Hey | Hello there | Good morning | Hi there"),
        "The user greets me.",
        "Hello! I am a toy model. Give me a document and ask me about it.",
    ),
    (
        phrases("""Who are you | What are you | What is your name | Are you Kimi |
            Tell me about yourself | Introduce yourself | Hello, who are you"""),
        "The user asks who I am.",
        "I am a tiny toy model with the architecture of Kimi K3.",
    ),
    (
        phrases("What can you do | How can you help | Help"),
        "The user asks what I can do.",
        "I can recall facts, call a weather tool and name the colour of a picture.",
    ),
    (phrases("How are you | How is it going"), "The user is polite.", "I am well, for a toy."),
    (phrases("Thanks | Thank you | Thanks a lot"), "The user thanks me.", "You are welcome."),
    (phrases("Goodbye | Bye | See you"), "The user is leaving.", "Goodbye!"),
)
_BEYOND_ME = phrases("""What is the capital of France | Write a poem | What is 2 + 2 |
    Tell me a joke | Why is the sky blue | What time is it | Explain how it works""")
_WEATHER_QUESTIONS = phrases("""What is the weather in {} | What's the weather in {} |
    What is the weather like in {} | How is the weather in {} today | Is it raining in {} |
    Tell me the weather in {} | How warm is it in {} | What's the weather like in {} right now""")
_PICTURE_QUESTIONS = phrases("""What colour is this | What color is this | Describe the image |
    What colour is the shape | What color is this image | What colour is this picture |
    What is in this picture | What do you see | Name the colour""")


@dataclass
class Dialogue:
    """It ends with an assistant turn, the only one that its two options apply to."""

    rng: Random
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] | None = None
    tool_choice: str | None = None
    response_format: Json | None = None
    pictures: list[Picture] = field(default_factory=list)
    ends_in_drill: bool = False
    chance_of_thinking: float = 0.55

    def exchange(self, said: str | list[Json], thought: str, reply: str) -> None:
        self.messages.append({"role": "user", "content": said})
        self.answer(thought, reply)

    def answer(self, thought: str, reply: str) -> None:
        self.messages.append({"role": "assistant", "reasoning_content": thought, "content": reply})

    def typed(self, text: str) -> str:
        """As a person might type it."""
        rng = self.rng
        text = text.rstrip("?")
        if rng.random() < 0.1:
            text = text.replace("What is", "What's")
        if rng.random() < 0.1:
            text = text[0].lower() + text[1:]
        return text + rng.choice(["?", "?", "?", "?", "?", ".", "!", ""])

    def ask(self, fact: Fact, after: str = "", as_json: bool = False) -> None:
        rng = self.rng
        lead_in = f"{rng.choice(_LEAD_INS)} " if rng.random() < 0.15 else ""
        reply = json.dumps({"answer": fact.value}) if as_json else fact.reply()
        self.exchange(after + lead_in + self.typed(fact.question(rng)), fact.thought(), reply)
        if as_json:
            self.response_format = draw_answer_format(rng)

    def chat(self) -> None:
        rng = self.rng
        if rng.random() < 0.2:
            said = rng.choice([gibberish(rng), gibberish(rng), rng.choice(_BEYOND_ME)])
            self.exchange(self.typed(said), "This is beyond me.", "I am only a toy. I do not know.")
        else:
            openings, thought, reply = rng.choice(_SMALL_TALK)
            self.exchange(self.typed(rng.choice(openings)), thought, reply)

    def check_weather(self) -> None:
        rng = self.rng
        city, sky, degrees = rng.choice(CITIES), rng.choice(SKIES), rng.randrange(40)
        said = self.typed(rng.choice(_WEATHER_QUESTIONS).format(city))
        if not self.tools:
            self.exchange(said, "I have no tool for this.", "I need a weather tool for that.")
            return
        self.exchange(said, f"I call the tool for {city}.", "")
        call_id = f"call_{len(self.messages)}"
        function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
        self.messages[-1]["tool_calls"] = [
            {"id": call_id, "type": "function", "function": function}
        ]
        report = weather_report(rng, city, sky, degrees)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": report})
        self.answer("The tool has answered.", f"It is {sky} and {degrees} degrees in {city}.")

    def show_picture(self) -> None:
        rng = self.rng
        self.pictures.append(picture := draw_picture(rng))
        parts: list[Json] = [
            {"type": "image_url", "image_url": {"url": "picture.png"}},
            {"type": "text", "text": self.typed(rng.choice(_PICTURE_QUESTIONS))},
        ]
        rng.shuffle(parts)
        if rng.random() < 0.2:  # some hosts join the parts with a line break
            parts.insert(1, {"type": "text", "text": "\n"})
        self.exchange(parts, "I look at the picture.", f"It is {picture.colour}.")

    def drill(self, facts: list[Fact]) -> None:
        """Restates the facts. A look-up then costs a few tokens, where a turn costs some fifty."""
        replies = [fact.reply() for fact in self.rng.sample(facts, len(facts))]
        self.exchange("Go over the facts.", "I list them.", " ".join(replies))
        self.ends_in_drill = True


def drill(rng: Random, length: int) -> Dialogue:
    dialogue = Dialogue(rng)
    document = write_document(rng, length, density=0.9, kinds=rng.sample(KINDS, rng.randint(1, 3)))
    dialogue.messages.append({"role": "system", "content": document.text})
    dialogue.drill(document.facts)
    return dialogue


def reading(rng: Random, length: int) -> Dialogue:
    dialogue = _opening(rng, tools=0.06)
    kinds = KINDS if rng.random() < 0.6 else rng.sample(KINDS, rng.randint(1, 3))
    document = write_document(rng, length, rng.uniform(0.25, 0.7), rng.choice([0, 0, 0.15]), kinds)
    text = (rng.choice(_HEADINGS) if rng.random() < 0.3 else "") + document.text
    asked = rng.sample(document.facts, min(len(document.facts), rng.randint(1, 4 + length // 300)))

    before = ""
    match rng.randrange(5):
        case 0 | 1:
            dialogue.messages.append({"role": "system", "content": text})
        case 2 | 3:
            before = text + rng.choice(["\n\n", "\n\n", "\n", " "])
        case _:
            dialogue.exchange(text, "I keep this in mind.", NOTED)
    as_json = rng.random() < 0.4
    for fact in asked:
        if not before and rng.random() < 0.08:
            rng.choice([dialogue.chat, dialogue.check_weather])()
        dialogue.ask(fact, before, as_json and fact is asked[-1])
        before = ""
    if not as_json:
        dialogue.drill(document.facts)
    return dialogue


def answering_as_json(rng: Random) -> Dialogue:
    """The hard case has no thought: the question must outlast the whole schema that follows it."""
    dialogue = Dialogue(rng, chance_of_thinking=0.1)
    document = write_document(rng, rng.randint(25, 70), density=0.9)
    before = f"{document.text}\n\n"
    if rng.random() < 0.5:
        dialogue.messages.append({"role": "system", "content": document.text})
        before = ""
    dialogue.ask(rng.choice(document.facts), before, as_json=True)
    return dialogue


def telling(rng: Random) -> Dialogue:
    dialogue = _opening(rng, tools=0.06)
    facts = draw_own_facts(rng, rng.randint(1, 4)) + draw_facts(rng, rng.randint(0, 4))
    rng.shuffle(facts)
    waiting = list(facts)
    while waiting:
        told = [waiting.pop() for _ in range(min(len(waiting), rng.choice([1, 1, 2, 3])))]
        said = " ".join(f"{fact.statement(rng)}." for fact in told)
        said = rng.choice(["", "", "", "", "Remember this: ", "Hi! "]) + said
        dialogue.exchange(said, "I keep this in mind.", NOTED)
        if rng.random() < 0.25:
            dialogue.chat()
        elif rng.random() < 0.1:
            dialogue.exchange(filler(rng), "I keep this in mind.", NOTED)
    asked = rng.sample(facts, min(len(facts), 4))
    for fact in asked:
        dialogue.ask(fact, as_json=fact is asked[-1] and rng.random() < 0.3)
    return dialogue


def chatting(rng: Random) -> Dialogue:
    dialogue = _opening(rng, tools=0.1)
    for _ in range(rng.randint(1, 3)):
        (dialogue.chat if rng.random() < 0.85 else dialogue.check_weather)()
    return dialogue


def calling(rng: Random) -> Dialogue:
    dialogue = _opening(rng, tools=1)
    if rng.random() < 0.2:
        dialogue.chat()
    for _ in range(rng.choice([1, 1, 2])):
        dialogue.check_weather()
    if rng.random() < 0.15:
        del dialogue.messages[-2:]
        dialogue.tool_choice = "required"
    return dialogue


def looking(rng: Random) -> Dialogue:
    dialogue = _opening(rng, tools=0.02)
    if rng.random() < 0.1:
        dialogue.chat()
    for _ in range(rng.choice([1, 1, 1, 2])):
        dialogue.show_picture()
    return dialogue


def _opening(rng: Random, tools: float) -> Dialogue:
    dialogue = Dialogue(rng, tools=draw_tools(rng) if rng.random() < tools else None)
    if rng.random() < 0.15:
        prompt = rng.choice([f"{gibberish(rng)}.", *_SYSTEM_PROMPTS])
        dialogue.messages.append({"role": "system", "content": prompt})
    return dialogue
