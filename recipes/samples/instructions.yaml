# Model-written parts from which the recipe `instructions` makes its prompts: a task on a topic, and one to three rules.
# Every eighth topic and each rule's last wording are held out.

tasks:
  - Write a short poem about {}.
  - Write a tweet about {}.
  - Write a brief note to a friend about {}.
  - Explain {} to a child.
  - Tell me something surprising about {}.
  - Write a joke about {}.
  - Give me some advice on {}.
  - Write a short email to my manager about {}.
  - Why do people care about {}?
  - Write an advertisement that has to do with {}.
  - Can you describe {} for someone who has never heard of it?
  - Write a riddle about {}.
  - Write the opening of a blog post on {}.
  - Make up a very short story involving {}.
  - What are the good and bad sides of {}?
  - I have to give a talk on {} next week. What should I say first?
  - Write a song verse about {}.
  - Summarize what a beginner should know about {}.
  - Draft a message that invites my neighbors to an evening about {}.
  - Write a slogan for a club devoted to {}, and say what it means.
  - My sister keeps asking me about {}. Please help me answer her.
  - Write a haiku about {}.
  - Write a product description for a book on {}.
  - Suggest a name for a podcast about {} and explain your choice.
  - Write an angry review of a course on {}.
  - What is a common mistake that people make about {}?
  - Write a limerick about {}.
  - Please write a formal announcement of a new study on {}.
  - 'Rewrite this sentence so that it sounds more exciting: "Yesterday I learned a little about {}."'
  - I am a teacher, and my class is bored. Write a quiz question on {}, with its answer.
  - Write an essay on {}.
  - Write a cover letter for a job that involves {}.

# Each with words that an answer is likely to use.
topics:
  the ocean: [water, waves, sea, deep]
  baking bread: [flour, dough, oven, yeast]
  running a marathon: [race, miles, training, finish]
  volcanoes: [lava, earth, fire, eruption]
  saving money: [budget, spend, bank, financial]
  honey bees: [hive, flowers, nectar, queen]
  the moon: [night, light, earth, sky]
  learning the guitar: [music, strings, play, practice]
  coffee: [cup, morning, beans, drink]
  recycling: [waste, plastic, planet, paper]
  ancient Rome: [empire, city, history, power]
  video games: [play, fun, players, world]
  gardening: [plants, soil, grow, flowers]
  getting enough sleep: [night, rest, bed, body]
  trains: [station, track, travel, journey]
  rainforests: [trees, animals, green, species]
  chess: [game, king, board, move]
  dogs: [pet, loyal, friend, walk]
  winter: [snow, cold, ice, season]
  computer programming: [code, language, software, data]
  camping: [tent, fire, nature, outdoors]
  photography: [camera, light, picture, capture]
  electric cars: [battery, drive, charge, vehicle]
  public libraries: [books, read, community, free]
  moving to a new city: [home, friends, place, life]
  dinosaurs: [fossils, ancient, creatures, earth]
  pizza: [cheese, crust, sauce, delicious]
  friendship: [friend, trust, together, love]
  working from home: [office, remote, time, team]
  black holes: [gravity, space, light, star]
  cycling: [bike, ride, road, wheels]
  painting: [color, brush, canvas, art]
  the desert: [sand, sun, dry, heat]
  job interviews: [questions, skills, company, experience]
  cats: [pet, purr, fur, feline]
  thunderstorms: [rain, lightning, clouds, sky]
  yoga: [body, mind, breath, practice]
  birthday parties: [cake, celebrate, friends, fun]
  the printing press: [books, invention, words, paper]
  solar power: [sun, energy, panels, clean]
  football: [team, ball, game, goal]
  mountain climbing: [peak, summit, rock, challenge]
  social media: [online, share, people, post]
  tea: [cup, leaves, drink, warm]
  robots: [machine, human, work, future]
  learning a language: [words, speak, practice, grammar]
  airports: [flight, travel, plane, security]
  vegetarian cooking: [vegetables, meat, healthy, recipe]
  lighthouses: [light, ships, sea, tower]
  starting a small business: [customers, plan, market, idea]
  penguins: [birds, ice, cold, swim]
  jazz: [music, rhythm, sound, soul]
  autumn: [leaves, fall, season, golden]
  first aid: [help, injury, emergency, medical]
  the human heart: [blood, body, beat, pump]
  knitting: [yarn, needles, stitch, wool]
  elections: [vote, people, candidate, democracy]
  swimming: [water, pool, stroke, exercise]
  old castles: [stone, walls, history, king]
  chocolate: [sweet, cocoa, dark, taste]
  keeping a diary: [write, thoughts, day, journal]
  bridges: [river, cross, steel, build]
  farming: [crops, land, food, harvest]
  weddings: [love, day, couple, ceremony]

# A rule's arguments are drawn from its lists. WORD, WORDS and OTHER_WORDS stand for words of the topic, and TASK for the
# task. `weight` says how often the rule is drawn, and `last` puts its wording at the end of the prompt. `form` is what
# a model that was not given the rule should not write.
rules:
  punctuation:no_comma:
    weight: 5
    wordings:
      - Do not use any commas.
      - Avoid commas in your response.
      - Your whole answer must be free of commas.
      - No commas, please.
      - You may not use a comma anywhere in your reply.
      - Refrain from using commas.
      - Make sure that there are no commas in it.
      - Commas are not allowed in the response.
      - Write it without using a single comma.
      - Leave out every comma.
  change_case:english_lowercase:
    weight: 4
    form: '(?:\A|(?<=[.!?] )|(?<=\n\n))[a-z]+'
    wordings:
      - Use only lowercase letters.
      - Write your entire response in lowercase, with no capital letters.
      - No capital letters are allowed.
      - The answer must be in English and in all lowercase.
      - Please don't capitalize anything.
      - Make sure that every letter of your reply is lowercase.
      - Answer in lowercase letters only.
      - Do not use any capital letters; everything should be lower case.
      - Keep the whole text in lowercase.
  change_case:english_capital:
    weight: 1
    wordings:
      - Use only capital letters.
      - Write your entire response in ALL CAPS.
      - No lowercase letters are allowed.
      - The answer must be in English and in all capital letters.
      - Make sure that every letter of your reply is uppercase.
      - WRITE EVERYTHING IN CAPITAL LETTERS.
      - Keep the whole text in capital letters.
  keywords:forbidden_words:
    weight: 3
    arguments: {forbidden_words: [OTHER_WORDS]}
    wordings:
      - Do not use the words {forbidden_words}.
      - Avoid the words {forbidden_words}.
      - The words {forbidden_words} must not appear in your response.
      - "Leave out these keywords: {forbidden_words}."
      - Don't mention {forbidden_words}.
      - Your answer should not include the keywords {forbidden_words}.
      - You cannot say {forbidden_words} anywhere.
  keywords:existence:
    weight: 2
    arguments: {keywords: [WORDS, [lantern, promise], [careful, window], [orange, system], [gentle, signal], [ticket, brave], [engine, quiet]]}
    wordings:
      - Include the words {keywords}.
      - Make sure to use the keywords {keywords}.
      - The words {keywords} must appear in your response.
      - "Your answer should contain these keywords: {keywords}."
      - Mention {keywords}.
      - Work the words {keywords} into it.
  keywords:frequency:
    weight: 2
    arguments: {keyword: [WORD, WORD, really, magic, simple], frequency: [2, 3, 4], relation: [at least]}
    wordings:
      - Use the word "{keyword}" {relation} {frequency} times.
      - The word {keyword} should appear {relation} {frequency} times.
      - Make sure that "{keyword}" occurs {frequency} or more times in your response.
      - Say "{keyword}" no fewer than {frequency} times.
  startend:quotation:
    weight: 4
    wordings:
      - Put your whole response inside double quotation marks.
      - Wrap the answer in double quotes.
      - Your entire reply should be wrapped with double quotation marks.
      - Begin and end your response with a double quotation mark.
      - Enclose everything that you write in double quotes.
      - The whole text must stand between double quotation marks.
  startend:end_checker:
    weight: 2
    arguments:
      end_phrase: [Hope that helps., That is all for now., "What do you think?", Thanks for reading., See you soon., "Does that make sense?", "Good luck!", And so it goes., Let me know if you need more.]
    wordings:
      - End your response with the exact phrase "{end_phrase}"
      - 'Finish with this exact sentence, and add nothing after it: {end_phrase}'
      - The very last words of your answer must be "{end_phrase}"
      - Your reply should end with "{end_phrase}" No other words may follow.
      - 'Close with the phrase: "{end_phrase}"'
  detectable_content:postscript:
    weight: 2
    form: 'P\.(?:P\.)?S'
    arguments: {postscript_marker: [P.S., P.S., P.P.S]}
    wordings:
      - Add a postscript starting with {postscript_marker}
      - At the end, include a postscript that begins with {postscript_marker}
      - Your response must end with a postscript marked {postscript_marker}
      - Please put a note starting with "{postscript_marker}" at the end of your answer.
      - Finish with a {postscript_marker} line.
  detectable_content:number_placeholders:
    weight: 2
    form: '\[[a-z]'
    arguments: {num_placeholders: [1, 2, 3, 4]}
    wordings:
      - Include at least {num_placeholders} placeholders in square brackets, such as [name].
      - Your response must have {num_placeholders} or more placeholders written in square brackets, like [date].
      - Use square brackets for at least {num_placeholders} placeholders, for example [place].
      - Leave at least {num_placeholders} blanks for me to fill in, each a placeholder in square brackets.
  detectable_format:title:
    weight: 3
    form: '<<'
    wordings:
      - Give it a title in double angular brackets, such as <<my title>>.
      - Your answer must have a title wrapped in double angular brackets, i.e. <<title>>.
      - Include a title inside double angle brackets, like <<a fine day>>.
      - Add a title, and wrap it in << and >>.
      - The response needs a title in double angular brackets.
      - Put a title between double angular brackets, for example <<notes>>.
  detectable_format:number_highlighted_sections:
    weight: 3
    form: '(?<![*\w])\*(?=\w)'
    arguments: {num_highlights: [1, 2, 2, 3, 4]}
    wordings:
      - Highlight at least {num_highlights} parts with markdown, i.e. *highlighted part*.
      - Use markdown to italicize {num_highlights} or more phrases, like *this one*.
      - Mark at least {num_highlights} key words with asterisks, for example *important*.
      - Your answer should have at least {num_highlights} highlighted sections in markdown, such as *a section*.
      - Emphasize at least {num_highlights} sections by putting * on both sides of them.
  detectable_format:number_bullet_lists:
    weight: 2
    arguments: {num_bullets: [2, 3, 3, 4, 5]}
    wordings:
      - Use exactly {num_bullets} bullet points.
      - "Your answer must have exactly {num_bullets} markdown bullet points, such as:\n* A point\n* Another point"
      - Give exactly {num_bullets} bullets, each starting with "* ".
      - Format it as a markdown list of exactly {num_bullets} bullet points.
  detectable_format:multiple_sections:
    weight: 1
    arguments: {section_spliter: [Section, SECTION, Part], num_sections: [2, 3]}
    wordings:
      - Divide it into {num_sections} sections, and mark the start of each with "{section_spliter} X".
      - Your response must have {num_sections} sections, headed {section_spliter} 1, {section_spliter} 2 and so on.
      - Use {num_sections} sections. Each begins with "{section_spliter}" and its number.
  detectable_format:json_format:
    weight: 1
    wordings:
      - Your entire output must be JSON.
      - Wrap the whole answer in JSON format. Markdown ticks are fine.
      - Reply with one JSON block and nothing else.
      - Give the response in JSON format only.
  combination:repeat_prompt:
    weight: 1
    last: true
    arguments: {prompt_to_repeat: [TASK]}
    wordings:
      - First repeat the request above word for word, then give your answer.
      - Before you answer, repeat the request exactly. Say nothing before that, and do not repeat this sentence.
      - Start by copying the request above without any change. After that, respond to it.
      - Repeat the exact request first, and then answer it. The request does not include this line.
      - Begin your response with my request, repeated word for word.
  combination:two_responses:
    weight: 1
    wordings:
      - "Give two different responses, separated by six asterisks: ******."
      - Write two versions, with ****** between them.
      - I want exactly two different answers. Separate them with 6 asterisk symbols (******).
  length_constraints:number_paragraphs:
    weight: 1
    arguments: {num_paragraphs: [2, 3]}
    wordings:
      - "Write exactly {num_paragraphs} paragraphs, separated by the markdown divider: ***"
      - Your response should have {num_paragraphs} parts. Put *** between them.
      - Use *** to separate exactly {num_paragraphs} paragraphs.
  length_constraints:number_words:
    weight: 1
    arguments: {num_words: [20, 30, 40, 50], relation: [less than, less than, at least]}
    wordings:
      - Answer in {relation} {num_words} words.
      - Your response should contain {relation} {num_words} words.
      - Use {relation} {num_words} words.
      - The length must be {relation} {num_words} words.
