"""What the speculation benchmark asks. These were written before the drafter, and stay as they are.

A text that is reworded until it drafts well would measure nothing.
"""

EDITS = [
    "Correct the spelling and grammar of this note, and change nothing else.\n\n"
    "Dear Ms Okafor, thank you for you're letter of 3 March. We have looked at the damp in the "
    "back bedroom and beleive that it comes from a blocked gutter. A roofer will visit on Tuesday "
    "morning to clear it, and he dont need to come inside. Once the wall has dryed out, which "
    "usually take about three weeks, we will send a painter. Please let us know if the stain gets "
    "any bigger in the mean time.",
    "Rename the variable `t` to `total` in this function, and give the whole function.\n\n"
    "def invoice_amount(lines, discount=0.0):\n    t = 0.0\n    for line in lines:\n"
    "        if line.quantity <= 0:\n            raise ValueError(f'bad quantity in {line.id}')\n"
    "        t += line.quantity * line.unit_price\n    if discount:\n        t -= t * discount\n"
    "    return round(t, 2)",
    "Rewrite this message so that it is more polite.\n\n"
    "The figures you sent on Monday are wrong again. The totals for the northern region do not "
    "match the ledger, and the chart on page four has no labels. Fix both and send me the report "
    "by noon on Thursday, because the board meets on Friday and I am not going to present it in "
    "this state.",
    "Put this paragraph into the past tense.\n\n"
    "The ferry leaves the harbour at six and follows the coast for an hour. The passengers drink "
    "coffee on the upper deck while the crew checks the lashings on the lorries. Near the "
    "lighthouse the wind rises, and the captain slows the engines. The island appears through the "
    "mist shortly before eight, and a small crowd waits on the pier for the post.",
]
EXTRACTIONS = [
    "List every person in this text, with their job and their town.\n\n"
    "The prize for engineering went to Marta Lindqvist, a bridge inspector from Umea. Tunde "
    "Adeyemi, who teaches chemistry in Ibadan, won the prize for education. The judges also "
    "praised Claire Fontaine, a midwife from Rennes, and Hiroshi Tanabe, a rice farmer from "
    "Niigata, whose work on flooded fields has halved the village's use of pesticide.",
    "Give the order number, the items, the delivery address and the total as JSON.\n\n"
    "Thank you for shopping with us. Order 48213-B was placed on 14 May. It has two oak shelves "
    "at 34.50 each, one box of brass screws at 4.20 and a tin of clear varnish at 11.80. It will "
    "be delivered to 27 Tanners Lane, Ludlow, within five working days. Your card has been charged "
    "85.00 in total.",
    "Copy out the lines of this log that are errors.\n\n"
    "09:14:02 INFO worker started on port 7012\n09:14:05 INFO connected to database orders\n"
    "09:15:41 ERROR payment 5531 was refused: card has expired\n09:15:58 INFO order 5532 shipped\n"
    "09:17:13 WARN queue is 80% full\n09:17:49 ERROR could not reach the mail server after 3 tries"
    "\n09:18:20 INFO order 5533 shipped\n09:19:07 ERROR disk /var/data has less than 1 GB free",
    "Answer from the text, and quote the sentences that say so. What must a tenant do before "
    "keeping a pet, and who pays for damage?\n\n"
    "The rent is due on the first day of each month. The tenant shall not keep any animal in the "
    "flat without first obtaining the written consent of the landlord. Bicycles must be left in "
    "the yard. Any damage caused by an animal shall be repaired at the tenant's own expense within "
    "thirty days. The landlord may enter the flat after giving two days' notice.",
]
SUMMARIES = [
    "Summarise this report.\n\n"
    "The town council voted on Wednesday to close Market Street to cars from next April. The "
    "street will be repaved with local stone, and forty trees will be planted along it. "
    "Shopkeepers are divided: the owner of the bakery expects more customers, while the hardware "
    "shop fears that people will not carry heavy goods to the car park. Delivery vans will still "
    "be allowed in before ten in the morning. The work will cost 2.1 million and take seven "
    "months, and a regional grant will cover half of it. The council will review the closure "
    "after two years.",
    "Give the main points of this meeting as a short list.\n\n"
    "Priya said that the new checkout page is finished but has not been tested on older phones. "
    "Sam reported that the search index is rebuilt every night and now takes four hours, which is "
    "too long. They agreed to move the release from the 12th to the 19th. Priya will borrow three "
    "test phones from the support team. Sam will try rebuilding only the products that have "
    "changed. The budget for next quarter was not discussed, as Ellen was away.",
    "Summarise this passage for a student.\n\n"
    "Honey bees tell each other where to find food by dancing on the comb. A forager that has "
    "found flowers walks in a figure of eight and shakes her body on the straight part. The angle "
    "of that run from the vertical matches the angle between the sun and the flowers, and its "
    "length tells the distance. Other bees follow the dancer in the dark hive, feeling her "
    "movements with their antennae. Because the sun moves, a bee that dances for a long time "
    "slowly changes her angle to match it.",
    "Summarise this customer's complaint for the support team.\n\n"
    "I bought your cordless drill in January and the battery stopped holding a charge after six "
    "weeks. I phoned twice and was promised a replacement, but nothing arrived. When I wrote in "
    "April I was told that batteries are not covered by the guarantee, although the box says that "
    "all parts are covered for two years. I have had to hire a drill to finish my kitchen. I would "
    "like a new battery and the 40 pounds that the hire cost me.",
]
# An agent's instructions, its tools with their arguments, and what it is told in turn.
TOOL_LOOPS = [
    (
        "You sort a help desk's tickets. Use a tool for each one.",
        {
            "assign_ticket": {"ticket_id": "string", "team": "string", "urgent": "boolean"},
            "close_ticket": {"ticket_id": "string", "reason": "string"},
        },
        [
            "Ticket HD-2041: the printer on the second floor jams on every page.",
            "Ticket HD-2042: nobody in accounts can log in, and payroll is due today.",
            "Ticket HD-2043: please ignore my last message, the cable was loose.",
            "Ticket HD-2044: a new colleague needs a laptop by next Monday.",
            "Ticket HD-2045: the shared calendar shows every meeting an hour late.",
        ],
    ),
    (
        "You keep a warehouse's stock records. Use a tool for each message.",
        {
            "record_delivery": {"product": "string", "quantity": "integer", "supplier": "string"},
            "look_up_stock": {"product": "string"},
        },
        [
            "Harlow Timber has just delivered 120 pine planks.",
            "How many tins of white primer do we have?",
            "We received 45 boxes of roofing nails from Castle Fixings.",
            "Check the stock of copper pipe, please.",
            "Northgate Glass dropped off 18 double-glazed panes this morning.",
        ],
    ),
]
CHATS = [
    "Tell me a story about a lighthouse keeper who is afraid of the sea.",
    "What should I think about before getting a dog?",
    "Why is the sky red at sunset?",
    "Write a short poem about the first cold day of autumn.",
    "I have a free weekend and no money. What could I do?",
    "How do I get better at speaking in front of people?",
    "Explain inflation as you would to a child.",
    "What would cities be like if nobody had invented the lift?",
    "Suggest a dinner that I can cook with lentils and one pan.",
    "Is it better to learn the piano or the guitar first?",
    "Describe a market in a town by a river, early in the morning.",
    "What made the printing press so important?",
    "Help me think of a name for a small bicycle repair shop.",
    "How do birds find their way when they migrate?",
    "My friend is moving abroad. What could I write in her card?",
    "What are the arguments for and against a four-day week?",
]
