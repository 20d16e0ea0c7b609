"""Made-up inputs in the language of a model's data, for a model card, which must not show a user's own examples."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_MOST_CHARACTERS = 20_000


class MadeUp(NamedTuple):
    """Texts in one language.

    Attributes:
        signs: Matches the letters of its script, or its commonest words if it is written in the Latin script.
        sentence: "A person walks forward."
        story: A few sentences about Ada and Ben.
    """

    signs: str
    sentence: str
    story: str


ENGLISH = MadeUp(
    r"\b(the|and|is|of|you|with|a)\b",
    "a person walks forward",
    "Ada and Ben planned to meet at the park on Friday, but it rained all day. They went to the library instead, and "
    "Ben borrowed a book about trains. They will try the park again on Sunday.",
)
# Japanese has Chinese characters too. Those that stand near its own syllabaries count for it.
_JAPANESE = MadeUp(
    r"[\u3040-\u30ff]|[\u4e00-\u9fff](?=[\u4e00-\u9fff]{0,3}[\u3040-\u30ff])",
    "人が前に歩く",
    "AdaとBenは金曜日に公園で会う予定でしたが、一日中雨でした。二人は図書館へ行き、Benは電車の本を借りました。",
)
_LANGUAGES = (
    ENGLISH,
    MadeUp(
        r"\b(der|die|das|und|ist|nicht|eine?|ich)\b",
        "eine Person geht vorwärts",
        "Ada und Ben wollten sich am Freitag im Park treffen, aber es regnete den ganzen Tag. Sie gingen in die "
        "Bibliothek, und Ben lieh ein Buch über Züge aus.",
    ),
    MadeUp(
        r"\b(le|les|et|est|une|je|pas|des)\b",
        "une personne marche vers l'avant",
        "Ada et Ben devaient se retrouver au parc vendredi, mais il a plu toute la journée. Ils sont allés à la "
        "bibliothèque, et Ben a emprunté un livre sur les trains.",
    ),
    MadeUp(
        r"\b(el|los|las|y|una|por|pero|del)\b",
        "una persona camina hacia adelante",
        "Ada y Ben iban a verse en el parque el viernes, pero llovió todo el día. Fueron a la biblioteca, y Ben sacó "
        "un libro sobre trenes.",
    ),
    _JAPANESE,
    MadeUp(
        r"[\u4e00-\u9fff]",
        "一个人向前走",
        "Ada和Ben原本打算星期五在公园见面，可是下了一整天的雨。他们改去了图书馆，Ben借了一本关于火车的书。",
    ),
    MadeUp(
        r"[\uac00-\ud7a3]",
        "사람이 앞으로 걷는다",
        "Ada와 Ben은 금요일에 공원에서 만나기로 했지만 하루 종일 비가 왔다. 둘은 도서관에 갔고, Ben은 책을 빌렸다.",
    ),
    MadeUp(
        r"[\u0400-\u04ff]",
        "человек идёт вперёд",
        "Ада и Бен хотели встретиться в парке в пятницу, но весь день шёл дождь. Они пошли в библиотеку, и Бен взял "
        "книгу о поездах.",
    ),
    MadeUp(
        r"[\u0600-\u06ff]",
        "شخص يمشي إلى الأمام",
        "خططت آدا وبن للقاء في الحديقة يوم الجمعة، لكن المطر هطل طوال اليوم. ذهبا إلى المكتبة، واستعار بن كتابا.",
    ),
    MadeUp(
        r"[\u0900-\u097f]",
        "एक व्यक्ति आगे चलता है",
        "एडा और बेन शुक्रवार को पार्क में मिलने वाले थे, लेकिन दिन भर बारिश हुई। वे पुस्तकालय गए, और बेन ने एक किताब ली।",
    ),
    MadeUp(
        r"[\u0e00-\u0e7f]",
        "คนเดินไปข้างหน้า",
        "เอดากับเบนนัดเจอกันที่สวนในวันศุกร์ แต่ฝนตกทั้งวัน ทั้งสองจึงไปห้องสมุด และเบนยืมหนังสือเกี่ยวกับรถไฟ",
    ),
)


def made_up_like(texts: Iterable[str]) -> MadeUp:
    """Return the texts of the language that these look most like, or else the English ones."""
    text = " ".join(texts)[:_MOST_CHARACTERS].lower()
    return max(_LANGUAGES, key=lambda language: len(re.findall(language.signs, text)))
