"""The prompts on whose answers models are compared. Nothing that quantizes a model may see them."""

from bitmill.text.tools.definitions import simple_tool

WITH_TOOLS = "tools"

PROMPTS = {
    "knowledge": (
        "How does a lock on a canal raise a boat?",
        "What is the difference between a moth and a butterfly?",
        "Why did the Hanseatic League decline?",
        "My sourdough loaves come out flat. What might be wrong?",
        "Explain what a mortgage's amortization is to a twelve-year-old.",
        "Which is the longest river in Asia, and where does it flow?",
    ),
    "reasoning": (
        "A tank holds 240 litres. One pipe fills it in 6 hours and another in 4. How long do both take together?",
        "Ida is older than Bo, and Cy is younger than Bo. Dee is older than Ida. Who is the second youngest, and why?",
        "A jacket costs 85 euros after a discount of 15%. What did it cost before?",
        "Show that the sum of any three consecutive integers is divisible by three.",
        "I roll two dice. How likely is a total of at least ten?",
        "If today is a Thursday, what day will it be in 100 days? Think it through.",
    ),
    "code": (
        "Write a JavaScript function that groups an array of objects by a given key.",
        "Why does this print an empty list?\n\nrows = iter([1, 2, 3])\nsum(rows)\nprint(list(rows))",
        "Write an SQL query for the three customers who borrowed the most books last month.",
        "How do I find all files over 100 MB under my home folder on Linux?",
        "Implement a ring buffer in C, with push and pop.",
        "Write a Python generator of the rows of Pascal's triangle, with a doctest.",
    ),
    "writing": (
        "Write a toast for a colleague who retires after thirty years as a school librarian.",
        "Make this more polite: Send me the figures today, I have asked twice already.",
        "Describe a harbour at dawn, without naming any colour.",
        "Suggest five names for a bicycle repair shop, each with a slogan.",
        "Summarize in one sentence: The council met on Monday and, after a long debate about parking, put off its vote "
        "on the new swimming pool until the spring, when the cost of the roof will be known.",
        "Plan a rainy Saturday at home for two children of six and nine.",
    ),
    "other languages": (
        "Warum frieren Seen von oben nach unten zu?",
        "Quelles sont les étapes pour repeindre une vieille chaise en bois ?",
        "¿Qué ventajas tiene viajar en tren frente al avión?",
        "请解释一下为什么月亮有圆有缺。",
        "おいしい緑茶のいれ方を教えてください。",
        "Escreva um convite curto para uma festa de aniversário na praia.",
    ),
    WITH_TOOLS: (
        "Where is my parcel? Its number is QX-40917.",
        "Book a table for four at the Blue Heron tomorrow at half past seven.",
        "How many Swedish crowns are 250 Canadian dollars?",
        "Check on parcels AB-112 and AB-113 for me.",
    ),
}

TOOLS = [
    simple_tool("track_parcel", "Says where a parcel is.", number="string"),
    simple_tool("book_table", "Books a table at a restaurant.", restaurant="string", guests="integer", time="string"),
    simple_tool("convert_currency", "Converts an amount of money.", amount="number", source="string", target="string"),
]
