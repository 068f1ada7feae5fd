# What a target is steered to ask about under data=self. docs/data.md explains the keys.
temperature: 0.9
top_p: 0.95

topics:
  word problem:
    weight: 8
    system: The user sets a short arithmetic word problem with several numbers, which ends in a question.
    openings:
      - $person has $number $things.
      - $person buys $small $things for $$$number each and
      - $person earns $$$number
      - A $place sells $things for $$$small each.
      - There are $number $things in a $place.
      - $person and $friend have $number $things in total.
      - $person has $small times as many $things as $friend.
      - A $vehicle travels $number
      - Every day, $person spends $number minutes
      - A $place had $number $things. On Monday,
      - $person is $small years older than $friend.
      - The price of $things at a $place is $$$number. There is a discount of
      - $person wants to share $number $things
      - It takes $person $small hours to
    until: "?"
    endings: &working
      - ""
      - ""
      - " Show your work."
      - "\nLet's think step by step."
      - "\nExplain each step, then give the final answer."
      - "\nSolve it step by step and write the result in \\boxed{}."
    max_tokens: 110
  symbolic maths:
    weight: 6
    system: The user sets one $maths problem, with its numbers and formulas, and does not solve it.
    openings:
      - "Solve for x: ${small}x"
      - Solve the equation ${small}x^2
      - Simplify the expression ($small
      - Find the derivative of f(x) = $small
      - Evaluate $$\frac{$small
      - Let $$f(x) = $small
      - Find all real numbers $$x$$ such that
      - What is the probability that
      - A $shape has
      - Find the area of a $shape with
      - How many positive integers
      - What is the remainder when $number
      - The sum of $small
      - Prove that
      - Compute the
      - In $maths, find the
      - "Solve this $maths problem: Given"
      - If $$x + y = $number$$ and
    until: "\n\n"
    endings: *working
    max_tokens: 100
  writing code:
    weight: 10
    system: The user gives a precise programming task in $language, about $coding.
    openings:
      - Write a $language function that
      - Write a $language function that takes $argument and
      - Write a Python function that takes $argument and returns
      - Write a function in Python to $verb
      - Write a Python function `${verb}_$noun` that
      - Write a $language program to $verb
      - Implement $algorithm in $language, with
      - In $language, given $argument,
      - Create a $language class for a $place that
      - How do I $verb $argument in $language without
      - I need a $language script that
      - Using $tool, write code that
      - Write an SQL query for the database of a $place that
      - Write a web page in HTML and CSS for a $place, with
    until: "\n"
    endings: ["", "", "", " Include an example of its use.", " Explain how it works.", " Add a few tests.",
      " Give its time complexity."]
    max_tokens: 110
  completing code:
    weight: 13
    system: The user gives a Python function's signature and a docstring with examples.
    openings:
      - "$complete\n```python\ndef ${verb}_$noun($parameters):\n    \"\"\""
      - "$complete\n\n```python\ndef ${verb}_$noun($parameters):\n    \"\"\" Given"
      - "$complete\n```python\n\ndef $noun($parameters):\n    \"\"\"\n    $docstring"
      - "$complete\n```python\n\ndef ${verb}_$noun($parameters):\n    \"\"\"$docstring"
      - "$complete\n```python\ndef is_$quality($parameters):\n    \"\"\"\n    $docstring"
      - "$complete\n```python\ndef ${quality}_$noun($parameters):\n    \"\"\"$docstring"
      - "$complete\n```python\nfrom typing import List\n\n\ndef ${verb}_$noun($typed) -> $result:\n    \"\"\" $docstring"
      - "$complete\n```python\ndef ${quality}_$noun($typed) -> $result:\n    \"\"\"\n    $docstring"
    until: '"""'
    endings: ["\n```", "\n\n```"]
    max_tokens: 250
  reading code:
    weight: 5
    system: The user shows a short piece of $language code about $coding.
    openings:
      - "Explain what this $language code does:\n```$language"
      - "Find and fix the bug in this code for $algorithm:\n```$language"
      - "Here is my $language function to $verb $argument. Why is its result wrong?\n```$language"
      - "Make this code faster and easier to read:\n```$language"
      - "Write unit tests for this function:\n```python\ndef ${verb}_$noun("
      - "Translate this into $other_language:\n```python\ndef ${verb}_$noun("
      - "What is the time complexity of this function?\n```python\ndef ${verb}_"
    until: "```"
    max_tokens: 300
  science:
    weight: 8
    system: The user is a student who asks one question about $science.
    openings:
      - Explain, for a course on $science, how
      - In $science, what is the difference between
      - In $science, why
      - From $science, describe the process of
      - What are the main principles of $science
      - Explain $science to
      - How does $science
      - What role does $science play in
      - Design an experiment in $science to
      - "A question on $science: calculate the"
      - List five facts from $science about
      - Thinking of $science, what would happen if
      - How can $science help to
    until: "\n"
    max_tokens: 90
  humanities:
    weight: 8
    system: The user asks one thoughtful question about $humanity.
    openings:
      - In $humanity, compare and contrast
      - Discuss the influence of $humanity on
      - What were the main causes of
      - How has $humanity shaped life in $country
      - In $humanity, what is
      - In the study of $humanity, who
      - Give an overview of $humanity, including
      - On $subject, give the arguments for and against the view that
      - How did $humanity
      - Write a short essay on $humanity that
      - Create a lesson plan on $humanity for
      - Give three examples from $humanity of
    until: "\n"
    max_tokens: 90
  creative writing:
    weight: 8
    system: The user asks for a piece of creative writing, in one or two sentences.
    openings:
      - Write a $piece set in $setting, where
      - Write a $tone $piece about $subject
      - Compose a $piece in which a $role
      - Write a $piece about a $role who
      - Describe $setting
      - Can you write a $tone $piece for
      - Invent a character from $setting who
      - Write a long, $tone article about $subject that
      - Write a travel guide to $country that
      - Write a $tone blog post about $subject
    until: "\n"
    max_tokens: 90
  business writing:
    weight: 6
    system: The user asks for a document that they need at work, in one or two sentences.
    openings:
      - Write a $document for a $place that
      - Draft a $document about
      - Write a $tone email to my
      - I am a $role. Write a $document
      - Help me outline a $document on $subject
      - Suggest five names and slogans for
      - Make a table that compares
    until: "\n"
    max_tokens: 90
  role play:
    weight: 6
    system: The user gives the assistant a role to play, and then asks it something.
    openings:
      - Pretend you are a $role in $setting. How
      - Act as a $role. I need your help with $subject. My
      - You are a $tone $role. Tell me
      - Imagine you are a $role, and explain $subject
      - Let's play a game. You are a $role and I am
      - Answer as $figure would. What
      - You are $figure. Stay in character, and tell me
      - Take the role of a $role from $country. Your task is to
      - I want you to be my $role. I will
    until: "\n"
    max_tokens: 120
  reasoning:
    weight: 5
    system: The user sets a short logic puzzle, which ends in a question.
    openings:
      - $person is taller than $friend.
      - "Here is a riddle:"
      - If all $things are
      - $person, $friend and two friends sit in a row.
      - There are $small boxes.
      - "What comes next in the sequence $small, $number,"
      - "Which one does not belong: $things,"
      - $person says that $friend
      - "Solve this puzzle. A $role has $small"
      - "Use common sense. If $person leaves the $things in a $vehicle and"
      - $person is the parent of $friend.
      - In a race, $person finishes before $friend
      - "Is this argument valid: every $role is"
    until: "?"
    endings: ["", " Explain your reasoning.", " Think it through step by step."]
    max_tokens: 110
  multiple choice:
    weight: 2
    system: The user asks an exam question with the options A, B, C and D.
    openings:
      - "Choose the right answer and say why.\n\nQuestion: In $science, which of the following"
      - "Choose the right answer.\n\nQuestion: In $humanity, which of the following"
    endings: ["", "\nExplain your choice."]
    max_tokens: 130
  advice:
    weight: 4
    system: The user asks about $subject.
    openings: ["", "How can I", "What are some tips for $subject", "I'm a $role and", "Give me a plan for"]
    until: "\n"
    max_tokens: 100
  task, then passage:
    weight: 6
    system: The user pastes a $passage about $subject.
    openings:
      - "Summarize this $passage about $subject:\n\n$start"
      - "Rewrite the following $passage to sound $tone:\n\n$start"
      - "Correct the grammar and improve the style of this text on $subject:\n\n$start"
      - "Extract the names, places and numbers from this $passage as JSON:\n\n$start"
      - "Is the sentiment of this review of a $place positive, negative or neutral? Say why.\n\nI"
      - "Translate this into $tongue:\n\n$start"
      - "List the key points of this text on $science:\n\n$start"
      - "Turn these facts about $humanity into a table:\n\n$start"
    until: "\n"
    max_tokens: 220
  one sentence:
    weight: 3
    system: The user gives a sentence about $subject.
    openings:
      - "Translate into $tongue: $start"
      - "How do you say this in $tongue?\n\nI"
      - "Say this in three other ways: $start"
      - "Make this sentence more $tone: $start"
      - "Fix the spelling and grammar: me and $person"
      - "Continue this $passage about $subject: $start"
    until: "."
    max_tokens: 70
  records:
    weight: 3
    system: The user pastes a few lines of data about a $place.
    openings:
      - "Convert this to $format:\n```csv\nname,age,city\n$person,$number,"
      - "Which row has the highest value? Then give the total.\n```csv\nitem,quantity,price\n$things,$number,"
      - "Describe this record in plain words:\n```json\n{\n  \"name\": \"$person\",\n  \"job\": \"$role\","
      - "Rewrite this as $format:\n```json\n{\"type\": \"$place\", \"country\": \"$country\","
    until: "```"
    max_tokens: 140
  structured answer:
    weight: 3
    system: The user asks for data, in one sentence.
    openings:
      - Give me $format that lists $small
      - Create $format for a $place, with the fields
      - Make a table about $science that compares
      - Make a table about $subject with the columns
      - Write a numbered list of steps to
      - Rank $small ideas for $subject by
    until: "\n"
    max_tokens: 80
  passage, then task:
    weight: 4
    system: The user pastes a $passage.
    openings:
      - "Read this $passage about $subject.\n\n$start"
      - "Here is an article on $science.\n\n$start"
      - "The following text is about $humanity.\n\n$start"
      - "News report:\n\n$person, a $number-year-old $role,"
      - "Dear $person,\n\nI am writing about $subject"
    endings:
      - "\n\nSummarize the text above in three sentences."
      - "\n\nWhat are its main points? Answer in bullet points."
      - "\n\nReturn a JSON object with its title, topic, keywords and a short summary."
      - "\n\nWrite three questions about this text, and answer them."
      - "\n\nRewrite this so that a child can understand it."
      - "\n\nExtract every name, place, date and number from it, as $format."
      - "\n\nWrite a $tone reply."
      - "\n\nClassify this text as news, opinion, science or personal, and give your reasons."
    max_tokens: 400

words:
  person: [Anna, Ben, Carlos, Dana, Emily, Farid, Grace, Hiro, Isabel, Jack, Kim, Liam, Maria, Noah, Olivia, Priya,
    Quinn, Rosa, Sam, Tom, Uma, Victor, Wendy, Yusuf, Zoe, John, Sarah, Mark, Lisa, James, Mrs. Lee, Mr. Brown]
  friend: [Alex, Bella, Chen, David, Elena, Frank, Gina, Henry, Ivy, Jamal, Kate, Leo, Mia, Nina, Omar, Paul, Ruth, Tim]
  small: [2, 3, 4, 5, 6, 7, 8, 9]
  number: [12, 14, 15, 16, 18, 20, 21, 24, 25, 27, 28, 30, 32, 35, 36, 40, 42, 45, 48, 50, 54, 60, 64, 72, 75, 80, 90]
  things: [apples, books, pencils, cookies, marbles, tickets, shirts, eggs, stamps, flowers, chairs, cupcakes, bottles,
    toys, oranges, cards, candles, boxes, pizzas, notebooks, coins, plants, sandwiches, balloons, shoes, bricks, fish]
  place: [bakery, school, farm, library, factory, shop, restaurant, hotel, museum, market, gym, cinema, hospital, zoo,
    garden, bookstore, warehouse, theater, coffee shop, start-up, bank, charity, harbor, train station]
  vehicle: [car, train, bus, cyclist, boat, plane, truck, runner]
  shape: [triangle, right triangle, rectangle, circle, square, trapezoid, cylinder, cone, sphere, regular hexagon]
  maths: [algebra, geometry, calculus, probability, statistics, number theory, combinatorics, trigonometry,
    linear algebra, sequences and series, inequalities, fractions, logarithms, complex numbers, polynomials]
  language: [Python, Python, Python, Python, Python, Python, JavaScript, JavaScript, Java, C++, C, Go, Rust,
    TypeScript, C#, Bash]
  other_language: [JavaScript, Java, C++, C, Go, Rust, TypeScript, C#, Ruby, PHP, Kotlin, Swift]
  coding: [strings, lists, dictionaries, sorting, searching, recursion, dynamic programming, prime numbers, digits,
    matrices, binary trees, graphs, files, dates, regular expressions, parsing, bit operations, geometry, statistics,
    stacks and queues, sets, web requests, error handling, data frames, games, number bases, brackets, ciphers]
  algorithm: [binary search, merge sort, quicksort, a linked list, a stack, a queue, a hash table, a trie, a heap,
    breadth-first search, depth-first search, Dijkstra's algorithm, the Fibonacci sequence, an LRU cache, a factorial,
    the sieve of Eratosthenes, the greatest common divisor, matrix multiplication, edit distance, a Caesar cipher,
    a binary search tree, run-length encoding, linear regression, a palindrome check, the knapsack problem]
  argument: [a list of integers, a string, two strings, a list of words, a positive integer, a sentence, two lists,
    a dictionary, a matrix, a list of floats, a sorted array, two integers, a list of tuples, a binary string, a date,
    a nested list, a file name, a binary tree, a list of intervals, a string of brackets]
  verb: [count, find, sort, remove, check, sum, merge, reverse, filter, convert, split, compare, replace, get, parse,
    group, calculate, extract, rotate, encode, generate, validate, decode, normalize, flatten, match, select, double,
    make, pick, max, min, next, order, shift, strip, total]
  noun: [vowels, digits, primes, duplicates, words, pairs, even_numbers, odd_elements, palindromes, largest, smallest,
    substrings, factors, median, average, prefixes, brackets, letters, intervals, squares, unique, common_items, binary,
    differences, positives, triples, longest_run, frequency, area, sequence, closest, divisors, spaces, scores,
    multiples, negatives, zeros, consonants, characters, sentences, names, grades, prices, dates, rows, cells, paths,
    neighbors, runs, peaks, suffixes, anagrams, fractions, powers, bits, keys, indices, elements, numbers, string,
    product, distance]
  parameters: ["numbers: List[int]", "text: str", "n: int", "words: List[str]", "values: List[float], limit: float",
    "a: int, b: int", "s", "lst", "n", "arr, k", "a, b", "items: list", "s: str, t: str", "x"]
  science: [mechanics, thermodynamics, electricity, optics, quantum physics, relativity, astronomy, organic chemistry,
    chemical reactions, the periodic table, genetics, evolution, cell biology, ecology, the immune system, nutrition,
    neuroscience, medicine, geology, climate science, oceanography, machine learning, computer networks, databases,
    cryptography, operating systems, civil engineering, renewable energy, robotics, statistics, botany, space flight,
    fluid dynamics, acoustics, magnetism, particle physics, biochemistry, microbiology, anatomy, pharmacology,
    epidemiology, zoology, plate tectonics, meteorology, materials science, electronics, bridge design, neural networks,
    algorithms, cybersecurity, cloud computing, agriculture, photosynthesis, acids and bases, nuclear energy,
    data science]
  humanity: [ancient Rome, ancient Greece, ancient Egypt, imperial China, the Middle Ages, the Renaissance, ethics,
    the French Revolution, the Industrial Revolution, the Cold War, the Second World War, African history, logic,
    American history, political philosophy, world religions, mythology, economics, monetary policy, law, psychology,
    sociology, linguistics, English literature, poetry, modern art, architecture, music history, film, education,
    geography, international trade, democracy, the media, the Ottoman Empire, the Mongol Empire, Japanese history,
    Indian history, the Maya, the Vikings, colonialism, the First World War, the Enlightenment,
    the civil rights movement, existentialism, Stoicism, Shakespeare's plays, the novel, theater, anthropology,
    inflation, taxation, market competition, business ethics, human rights, diplomacy, urban planning, migration]
  subject: [travel, cooking, gardening, fitness, sleep, personal finance, remote work, job interviews, friendship,
    parenting, pets, football, music, photography, video games, social media, artificial intelligence, electric cars,
    climate change, the ocean, space, city life, a festival, healthy eating, learning a language, history, marketing,
    customer service, online privacy, housing, public transport, the stock market, a new product, a local election,
    wildlife, fashion, mental health, university life, volunteering, the weather, teamwork, small businesses, hiking,
    chess, coffee, baking, movies, books, weddings, moving house, retirement, home repair, cycling, basketball, yoga,
    smartphones, recycling, farming, museums, childhood, leadership, negotiation, public speaking, time management,
    exams, insurance, start-ups, advertising, tourism, vaccines, air pollution, a storm, a concert, a court case,
    a scientific discovery, loneliness, courage]
  piece: [short story, short story, poem, sonnet, song, dialogue, fairy tale, speech, diary entry, letter, film scene,
    mystery story, science fiction story, limerick, fable, monologue, descriptive paragraph, ballad, ghost story,
    adventure story, love story, toast, podcast script, opening chapter, myth, review]
  tone: [formal, friendly, funny, persuasive, dramatic, cheerful, serious, concise, polite, vivid, professional]
  role: [teacher, doctor, detective, pirate, chef, lawyer, software engineer, tour guide, robot, wizard, scientist,
    journalist, farmer, coach, historian, nurse, pilot, salesperson, poet, king, student, manager, time traveler,
    therapist, interviewer, translator, tutor, astronaut, architect, mechanic, librarian, comedian, sports commentator,
    financial adviser, film critic, sailor, knight, dragon, spy, painter, musician, judge, dietitian, shopkeeper,
    philosopher]
  document: [cover letter, business plan, product description, press release, project proposal, meeting agenda,
    job posting, marketing plan, progress report, letter of apology, newsletter, presentation, policy, user guide]
  passage: [news article, report, paragraph, story, customer review, blog post, message, company announcement]
  start: [The, The, In, Last year, A new, Many, When, On Monday, According to, Researchers, Our, After, For]
  tongue: [French, Spanish, German, Italian, Portuguese, Dutch, Chinese]
  setting: [a medieval village, a space station, a desert town, a rainy city, an old lighthouse, a mountain inn,
    a night market, an enchanted forest, a ship at sea, the far future, a quiet suburb, a ruined castle, an island,
    a frozen planet, the Wild West, a busy airport, an underwater city, a boarding school, a jungle camp,
    Victorian London]
  country: [Japan, Italy, Brazil, Kenya, Canada, India, France, Mexico, Egypt, Australia, Norway, Peru, Thailand, Spain,
    Greece, Morocco, Vietnam, Ireland, Turkey, New Zealand, Germany, China, the United States, Iceland]
  figure: [Socrates, Cleopatra, Albert Einstein, Marie Curie, Sherlock Holmes, William Shakespeare, Leonardo da Vinci,
    Napoleon, Jane Austen, Abraham Lincoln, Charles Darwin, Ada Lovelace, Confucius, Robin Hood, an old oak,
    a house cat, an alien, Santa Claus]
  format: [JSON, JSON, a JSON object, a Markdown table, CSV, YAML, XML, a bulleted list]
  tool: [pandas, NumPy, Flask, React, matplotlib, PyTorch, scikit-learn, Node.js, regular expressions, asyncio, SQLite,
    Docker]
  quality: [even, odd, prime, sorted, valid, balanced, unique, longest, shortest, largest, smallest, positive, equal,
    nested, increasing, common, missing, special, square, repeated, first, last, nearest, reversed]
  result: [int, int, bool, str, float, list, "List[int]", "List[str]"]
  docstring: [Given, Return, Return the, Return True if, Check whether, You are given, Write a function that,
    Create a function that, This function takes, Your task is to, Find the, Compute, For each, The input is,
    Implement a function that, Takes]
  typed: ["numbers: List[int]", "text: str", "n: int", "words: List[str]", "values: List[float]", "a: int, b: int",
    "s: str, k: int", "grid: List[List[int]]", "x: float", "items: list, target: int"]
  complete: ["Complete this function:", "Implement the function below.", "Fill in the body so that the examples hold:",
    "Finish the following Python code.", "Solve this problem in Python:", "Write code that does what the docstring says.",
    "Write the missing code. It has to pass the tests:", "Give a correct solution to this exercise:",
    "Please write out the whole function, and explain it briefly:", "Here is a coding problem. Write a solution:"]
