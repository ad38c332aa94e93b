"""Texts that tokenizers are trained on and compared over."""

PROSE = [
    "The tide turned at four, and the shoal moved north along the reef.",
    "I'm sure they've said it's fine; WE'LL see, won't we? She'd know. You'RE late, O'Neill.",
    "Über den Fluss führt eine schmale Brücke, größer als die Straße davor.",
    "L'été dernier, nous avons mangé des crêpes près de l'île ; c'était « délicieux » !",
    "¿Dónde está el niño? ¡Mañana saldrá el sol a las 6:45!",
    "İstanbul'da ılık bir akşam; ışıklar ve DİĞER şeyler.",
    "Tôi muốn học tiếng Việt ở thành phố biển này.",
    "Стая рыб плывёт к берегу, а чайки кружат над водой.",
    "Ο ΩΚΕΑΝΟΣ είναι βαθύς και τα ψάρια ταξιδεύουν μαζί.",
    "הדגים שוחים יחד בַּיָּם הגדול.",
    "تَسْبَحُ الأسماك معًا في البحر، وعددها ١٢٣٤٥.",
    "मछलियाँ समुद्र में एक साथ तैरती हैं। कुल ४२ थीं।",
    "மீன்கள் கடலில் ஒன்றாக நீந்துகின்றன.",
    "ฝูงปลาว่ายน้ำไปด้วยกันในทะเลลึก",
    "鱼群在清晨游向珊瑚礁，一共有3000条。𠮷田先生看见了。",
    "魚の群れがゆっくりとサンゴ礁へ向かっています。ｶﾀｶﾅとＡＢＣ１２３。",
    "물고기 떼가 아침에 산호초로 헤엄쳐 갑니다.",
    "ዓሦች በባሕር ውስጥ ይዋኛሉ። თევზები ზღვაში ცურავენ. Ձկները լողում են։",
]

CODE = [
    "static int sum(const int *v, size_t n)\n{\n\tint s = 0;\n\twhile (n--)\n\t\ts += v[n];\n}\n",
    'def greetUser(name: str) -> None:\r\n    print(f"hi, {name}!")  # HTTPServer\r\n\r\n',
    '{"path": "C:\\\\data\\\\a_b.txt", "values": [1, -2.5e10, null]}',
    "https://example.com/a/b?q=1&r=%20#top <a href='x'>//\n/</a> $5 ^_^ `~|",
    "1 12 123 1234 12345 1,000,000.50 0x1F 3.14159 2024-02-29 ½ x² Ⅷ ①",
    "total:   42\n\n  7 items\t\t9",
]

EMOJI = [
    "🐟🐠🐡 fish 🎣!",
    "👩‍👩‍👧‍👦 👍🏽 🇯🇵🇧🇷 ❤️ 1️⃣ 🏳️‍🌈",
    "∀x∈ℝ: x ≤ ∞ → √x ≠ π ♞ 𝔘𝔫𝔦 ™ ㎏ ﬁ ﷺ",
]

SPACE = [
    "",
    " ",
    "  ",
    "\n",
    " leading",
    "   three before, two after  ",
    "a\tb\n\nc \n \r\n d\x0b\x0ce",
    "a" + " " * 70 + "b" + "\n" * 40,
    "no\u00a0break \u0085next \u180e\u180e vowel "
    "\u2003em\u2028line\u3000wide \u200bzero \ufeffmark",
    " \x1c\x1d \x1e\x1f x",
    "▁ ▁▁word Ġword Ċ",
]

ODD = [
    "nul\x00in\x00\x00side \x01\x7f\x1b[0m",
    "e\u0301 \u00e9 A\u030a \u212b o\u0302\u0323 o\u0323\u0302 \u0301alone \u0958 \u0344",
    "Z\u0351\u036b\u0343\u0322\u0339a\u0334\u0319\u0363l\u0345\u0300go",
    "\u1112\u1161\u11ab \u1100\u1161 \uac00\u11a7 \uac00\u11a8",
    "\ufffd \ue000 \uffff \U0010ffff \u202eright\u202c soft\u00adhyphen it'\u017f",
    "a" * 300 + "!" * 100 + "ab" * 50,
    "<0x41> <0xE2>",
]

CONTROL = [
    "<s>[INST] hello [/INST] there</s><s> again<unk>",
    "one<|endoftext|>two <|endoftext|> three<|endoftext",
    "<|im_start|>user\nHi <think>hm</think><|im_end|>\n<|im_start|>",
    "<|begin_of_text|>Hello<|eot_id|> <｜User｜>hi<｜end▁of▁sentence｜>",
]

TRAINING = PROSE + CODE + EMOJI + SPACE
TEXTS = TRAINING + ODD + CONTROL
