"""The text on which a model's inputs are sampled. It is short, so it is as varied as it can be."""

TEXTS = (
    "The bridge at Kelmarsh was designed by Harriet Voss and opened on 14 June 1893, after a flood had carried away "
    "its wooden predecessor. It has three iron arches, the longest of which spans 41 metres (135 ft). During the "
    "Second World War it was closed to all but military traffic, and in 1978 the county council proposed to demolish "
    "it. A campaign led by local historians saved the structure, which is now a listed building.",
    "= Reception =\n\nCritics praised the film's photography but found its second half slow. \"Nothing happens, and it "
    'happens beautifully," wrote one reviewer. It earned $12.4 million in its first month, was nominated for two '
    "awards, and was later adapted as a television series, which ran for 26 episodes. The director, who had previously "
    "played guitar in a band, said that she did not expect to work with the studio again.",
    'def load_prices(path: str) -> dict[str, float]:\n    """Read a CSV file of products."""\n    prices = {}\n'
    "    with open(path, newline='') as f:\n        for row in csv.DictReader(f):\n            if not row['price']:\n"
    "                raise ValueError(f\"no price in {row}\")\n            prices[row['name']] = float(row['price'])\n"
    "    return prices\n\n// C++\nfor (int i = 0; i < n; ++i) { total += v[i] * w[i]; }",
    "Der Zug nach Hamburg hatte zwanzig Minuten Verspätung, weil ein Baum auf die Gleise gefallen war. Nous avons "
    "attendu longtemps devant la porte du musée. Mañana lloverá en el norte del país. 今天的会议推迟到下午三点。"
    "駅まで歩いて十分です。Мы живём недалеко от моря.",
)

# A question and its answer. They go through the model's chat template.
CHATS = (
    (
        "A farmer packs 156 eggs in boxes of 12, and sells each box for $4. How much does she earn?",
        "Let's work it out step by step.\n\n1. **Boxes:** 156 / 12 = 13.\n2. **Earnings:** 13 * 4 = 52.\n\nSo she "
        "earns **$52**. To check, note that 13 boxes hold 13 * 12 = 156 eggs.",
    ),
    (
        "Why do leaves change colour? Answer briefly, and then give the reason as JSON.",
        "In autumn, shorter days cause trees to stop producing chlorophyll, the green pigment that absorbs light. As "
        "it breaks down, yellow and orange pigments become visible. Here's the summary you asked for:\n\n```json\n"
        '{"name": "senescence", "causes": ["less light", "cold"], "reversible": false}\n```\n\nLet me know if you '
        "would like more detail!",
    ),
    (
        "I have a job interview next week and I'm nervous. Any advice?",
        "It's completely normal to feel that way. Here are a few tips that can help:\n\n- **Research the company**, so "
        "you understand its goals and values.\n- Practice common questions with a friend.\n- Get a good night's sleep, "
        "and arrive early.\n\nRemember, they invited you because your experience impressed them. Good luck!",
    ),
)
