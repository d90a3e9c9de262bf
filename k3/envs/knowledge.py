"""General: answer from memory. A harder question needs several facts, and every one right."""

import itertools
from http import HTTPStatus
from random import Random

from k3.config.data import Columns
from k3.envs.answers import FileQuestion, read_questions
from k3.envs.env import Content

# Numbered facts about the world, in the order of their numbers.


def _pairs(text: str) -> list[tuple[str, str]]:
    words = text.split()
    return list(zip(words[::2], words[1::2], strict=True))


def _rows(text: str) -> list[list[str]]:
    lines = (line.split("; ") for line in text.strip().splitlines())
    return [row.split(", ") for row in itertools.chain(*lines)]


ELEMENTS = _pairs("""
H hydrogen He helium Li lithium Be beryllium B boron C carbon N nitrogen O oxygen F fluorine Ne neon
Na sodium Mg magnesium Al aluminium Si silicon P phosphorus S sulfur Cl chlorine Ar argon
K potassium Ca calcium Sc scandium Ti titanium V vanadium Cr chromium Mn manganese Fe iron Co cobalt
Ni nickel Cu copper Zn zinc Ga gallium Ge germanium As arsenic Se selenium Br bromine Kr krypton
Rb rubidium Sr strontium Y yttrium Zr zirconium Nb niobium Mo molybdenum Tc technetium Ru ruthenium
Rh rhodium Pd palladium Ag silver Cd cadmium In indium Sn tin Sb antimony Te tellurium I iodine
Xe xenon Cs caesium Ba barium La lanthanum Ce cerium Pr praseodymium Nd neodymium Pm promethium
Sm samarium Eu europium Gd gadolinium Tb terbium Dy dysprosium Ho holmium Er erbium Tm thulium
Yb ytterbium Lu lutetium Hf hafnium Ta tantalum W tungsten Re rhenium Os osmium Ir iridium
Pt platinum Au gold Hg mercury Tl thallium Pb lead Bi bismuth Po polonium At astatine Rn radon
Fr francium Ra radium Ac actinium Th thorium Pa protactinium U uranium Np neptunium Pu plutonium
Am americium Cm curium Bk berkelium Cf californium Es einsteinium Fm fermium Md mendelevium
No nobelium Lr lawrencium Rf rutherfordium Db dubnium Sg seaborgium Bh bohrium Hs hassium
Mt meitnerium Ds darmstadtium Rg roentgenium Cn copernicium Nh nihonium Fl flerovium Mc moscovium
Lv livermorium Ts tennessine Og oganesson
""")
"""Symbol and name, by atomic number."""

STATES = _rows("""
Delaware, Dover; Pennsylvania, Harrisburg; New Jersey, Trenton; Georgia, Atlanta
Connecticut, Hartford; Massachusetts, Boston; Maryland, Annapolis; South Carolina, Columbia
New Hampshire, Concord; Virginia, Richmond; New York, Albany; North Carolina, Raleigh
Rhode Island, Providence; Vermont, Montpelier; Kentucky, Frankfort; Tennessee, Nashville
Ohio, Columbus; Louisiana, Baton Rouge; Indiana, Indianapolis; Mississippi, Jackson
Illinois, Springfield; Alabama, Montgomery; Maine, Augusta; Missouri, Jefferson City
Arkansas, Little Rock; Michigan, Lansing; Florida, Tallahassee; Texas, Austin; Iowa, Des Moines
Wisconsin, Madison; California, Sacramento; Minnesota, Saint Paul; Oregon, Salem; Kansas, Topeka
West Virginia, Charleston; Nevada, Carson City; Nebraska, Lincoln; Colorado, Denver
North Dakota, Bismarck; South Dakota, Pierre; Montana, Helena; Washington, Olympia; Idaho, Boise
Wyoming, Cheyenne; Utah, Salt Lake City; Oklahoma, Oklahoma City; New Mexico, Santa Fe
Arizona, Phoenix; Alaska, Juneau; Hawaii, Honolulu
""")
"""State and capital, in the order of joining the United States."""

COUNTRIES = _rows("""
Egypt, Cairo, 20; Greece, Athens, 30; Belgium, Brussels, 32; France, Paris, 33; Spain, Madrid, 34
Hungary, Budapest, 36; Italy, Rome, 39; Romania, Bucharest, 40; Austria, Vienna, 43
Denmark, Copenhagen, 45; Sweden, Stockholm, 46; Norway, Oslo, 47; Poland, Warsaw, 48
Germany, Berlin, 49; Peru, Lima, 51; Cuba, Havana, 53; Argentina, Buenos Aires, 54
Chile, Santiago, 56; Venezuela, Caracas, 58; Australia, Canberra, 61; New Zealand, Wellington, 64
Thailand, Bangkok, 66; Japan, Tokyo, 81; South Korea, Seoul, 82; Vietnam, Hanoi, 84
China, Beijing, 86; India, New Delhi, 91; Pakistan, Islamabad, 92; Afghanistan, Kabul, 93
Iran, Tehran, 98; Morocco, Rabat, 212; Algeria, Algiers, 213; Tunisia, Tunis, 216
Senegal, Dakar, 221; Mali, Bamako, 223; Burkina Faso, Ouagadougou, 226; Niger, Niamey, 227
Ghana, Accra, 233; Nigeria, Abuja, 234; Angola, Luanda, 244; Rwanda, Kigali, 250
Ethiopia, Addis Ababa, 251; Kenya, Nairobi, 254; Uganda, Kampala, 256; Mozambique, Maputo, 258
Zambia, Lusaka, 260; Madagascar, Antananarivo, 261; Zimbabwe, Harare, 263; Namibia, Windhoek, 264
Malawi, Lilongwe, 265; Lesotho, Maseru, 266; Botswana, Gaborone, 267; Eritrea, Asmara, 291
Portugal, Lisbon, 351; Ireland, Dublin, 353; Albania, Tirana, 355; Malta, Valletta, 356
Finland, Helsinki, 358; Bulgaria, Sofia, 359; Lithuania, Vilnius, 370; Latvia, Riga, 371
Estonia, Tallinn, 372; Armenia, Yerevan, 374; Serbia, Belgrade, 381; Croatia, Zagreb, 385
Slovenia, Ljubljana, 386; Slovakia, Bratislava, 421; Belize, Belmopan, 501
Honduras, Tegucigalpa, 504; Nicaragua, Managua, 505; Guyana, Georgetown, 592; Ecuador, Quito, 593
Suriname, Paramaribo, 597; Uruguay, Montevideo, 598; Fiji, Suva, 679; Samoa, Apia, 685
Cambodia, Phnom Penh, 855; Laos, Vientiane, 856; Bangladesh, Dhaka, 880; Lebanon, Beirut, 961
Jordan, Amman, 962; Oman, Muscat, 968; Qatar, Doha, 974; Bhutan, Thimphu, 975
Mongolia, Ulaanbaatar, 976; Nepal, Kathmandu, 977; Tajikistan, Dushanbe, 992
Azerbaijan, Baku, 994; Kyrgyzstan, Bishkek, 996; Uzbekistan, Tashkent, 998
""")
"""Country, capital and international calling code."""


FACTS = (1, 2, 5)
"""The numbers that a question of each level asks for."""

# Python 3.13 renamed the others, and a problem must not depend on the interpreter.
_STATUSES = [HTTPStatus(n) for n in (*range(200, 209), *range(400, 413), *range(500, 509))]


def number(rng: Random, indirect: bool) -> tuple[str, int, str]:
    """A phrase, the number that it means, and why."""
    kind = rng.choices(("element", "state", "country", "status"), (3, 2, 3, 1))[0]
    if kind == "element":
        value = rng.randint(1, len(ELEMENTS))
        symbol, name = ELEMENTS[value - 1]
        subject = f"the element with the symbol {symbol}" if indirect else name
        return f"the atomic number of {subject}", value, f"{symbol}, {name}, is element {value}."
    if kind == "state":
        value = rng.randint(1, len(STATES))
        name, capital = STATES[value - 1]
        subject = f"the state whose capital is {capital}" if indirect else name
        why = f"{name}, with the capital {capital}, is state {value}."
        return f"the place of {subject} in the order of joining the United States", value, why
    if kind == "country":
        name, capital, code = rng.choice(COUNTRIES)
        subject = f"the country whose capital is {capital}" if indirect else name
        why = f"{name}, with the capital {capital}, has the code {code}."
        return f"the international calling code of {subject}", int(code), why
    status = rng.choice(_STATUSES)
    why = f"{status.phrase} is {status.value}."
    return f'the HTTP status code for "{status.phrase}"', status.value, why


class Knowledge(FileQuestion):
    levels = len(FACTS)

    def __init__(
        self, level: int = 1, file: str | None = None, columns: Columns | None = None
    ) -> None:
        self.facts = FACTS[level - 1]
        self.given = read_questions(file, columns) if file else []

    def generate(self, rng: Random) -> Content:
        if self.given:
            return rng.choice(self.given)
        phrases, values, steps = zip(
            *(number(rng, self.facts > 1) for _ in range(self.facts)), strict=True
        )
        if self.facts == 1:
            answers = [str(values[0]), f"+{values[0]}"]
            return {"question": f"What is {phrases[0]}?", "answers": answers, "steps": list(steps)}
        rest = sum(values) % len(ELEMENTS)
        symbol, name = ELEMENTS[rest]
        question = (
            f"Add these numbers: {'; '.join(phrases)}. Take the remainder on dividing by "
            f"{len(ELEMENTS)}, and add 1. Which chemical symbol has that atomic number?"
        )
        total = f"{'+'.join(map(str, values))}={sum(values)}, which leaves {rest}."
        last = f"Element {rest + 1} is {name}."
        return {"question": question, "answers": [symbol], "steps": [*steps, total, last]}
