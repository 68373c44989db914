def odd_characters(completions, **columns):
    return [float(sum(ord(character) % 2 for character in text)) for text in completions]
