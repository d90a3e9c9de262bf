"""What generated calls are made of: values, parameters, functions, and the wording of requests."""

from dataclasses import dataclass

_VALUES = """
city: Lisbon, Nairobi, Buenos Aires, Oslo, Kuala Lumpur, Denver, Cape Town, Osaka, Glasgow, Lima,
  Salt Lake City, Hanoi, Marseille, Tel Aviv, Perth, Santa Fe, Krakow, Mumbai, Quebec City, Accra,
  New Orleans, Zurich, Bogota, St. Louis, Helsinki, Abu Dhabi, Naples, Seoul, San Antonio, Dublin,
  Casablanca, Baltimore, Hong Kong, Vienna, Tucson, Manila, Rio de Janeiro, Munich, Ottawa, Athens,
  Kansas City, Istanbul, Auckland, Valencia, Memphis, Jakarta, Palm Springs, Prague, Calgary, Lagos
country: Portugal, Kenya, South Korea, Chile, Norway, Vietnam, New Zealand, Egypt, Poland, Peru,
  Costa Rica, Ghana, Finland, Sri Lanka, Mexico, Ireland, Thailand, Saudi Arabia, Greece, Canada,
  Morocco, Argentina, Iceland, Indonesia, South Africa, Austria, Nepal, Turkey, Japan, Brazil
region: Oregon, Bavaria, North Dakota, Tuscany, Ontario, Queensland, New Mexico, Patagonia, Vermont,
  Andalusia, West Virginia, Kerala, Alaska, Normandy, British Columbia, Ohio, Yorkshire, Nevada
site: Lake Tahoe, Mount Kenya, Hyde Park, Death Valley, Loch Ness, Bondi Beach, Table Mountain,
  Union Square, Glacier Bay, Victoria Falls, Cape Cod, Black Forest, Tower Bridge, Crater Lake
person: Ada Lovelace, Nelson Mandela, Marie Curie, Simon Bolivar, Alan Turing, Joan of Arc,
  Niels Bohr, Amelia Earhart, Marco Polo, Rosa Parks, Johannes Kepler, Queen Victoria, Cleopatra,
  Michael Faraday, Florence Nightingale, Genghis Khan, Emmy Noether, Harriet Tubman, Archimedes
author: Jane Austen, Chinua Achebe, Leo Tolstoy, Toni Morrison, Jules Verne, Mary Shelley, Homer,
  Franz Kafka, Agatha Christie, Pablo Neruda, Mark Twain, Virginia Woolf, H. G. Wells, Italo Calvino
musician: Nina Simone, Miles Davis, ABBA, Bob Marley, Edith Piaf, Daft Punk, Johnny Cash, Bjork,
  Ella Fitzgerald, Radiohead, Ravi Shankar, Dolly Parton, Fleetwood Mac, Chopin, David Bowie
painter: Frida Kahlo, Paul Klee, Hokusai, Rembrandt, Gustav Klimt, Mary Cassatt, Edward Hopper,
  Titian, Paul Cezanne, Diego Rivera, Edgar Degas, Joan Miro
athlete: Usain Bolt, Simone Biles, Pele, Steffi Graf, Wayne Gretzky, Eliud Kipchoge, Mia Hamm,
  Tim Duncan, Babe Ruth, Katie Ledecky, Sachin Tendulkar, Magnus Carlsen
name: Maria, Omar, Priya, Tom, Ingrid, Kenji, Fatima, Lucas, Chloe, Ahmed, Wei, Sofia, Noah, Amara,
  Ivan, Grace, Diego, Hannah, Ravi, Elena, Jack, Yuki, Leila, Peter
adjective: Silver, Hidden, Northern, Golden, Broken, Little, Crimson, Silent, Wild, Royal, Blue,
  Last, Iron, Bright, Frozen, Lucky, Distant, Green, Hollow, Grand
noun: River, Falcon, Garden, Harbor, Kingdom, Lantern, Summit, Tiger, Orchard, Voyage, Mirror,
  Comet, Bridge, Forest, Anchor, Crown, Meadow, Dragon, Island, Arrow
product: desk lamp, running shoes, rice cooker, backpack, wireless mouse, yoga mat, umbrella, tent,
  coffee grinder, winter jacket, electric kettle, headphones, office chair, drill, water bottle,
  sofa
food: tomatoes, brown rice, spinach, eggs, olive oil, lentils, salmon, garlic, sweet potatoes, tofu,
  almonds, mushrooms, oats, green beans, yogurt, lemons, cheddar, chickpeas, basil, bananas
dish: pad thai, onion soup, paella, banana bread, ramen, fish tacos, risotto, falafel,
  apple crumble, goulash, dumplings, lamb curry, waffles, potato salad
cuisine: Thai, Greek, Ethiopian, Korean, Mexican, Lebanese, French, Indian, Peruvian, Turkish
animal: red fox, otter, snow leopard, barn owl, humpback whale, gecko, honey bee, moose, sea turtle,
  flamingo, gray wolf, koala, octopus, bald eagle
plant: lavender, red maple, bamboo, aloe vera, sunflower, wheat, fern, white oak, tulip, barley,
  mint
substance: copper, ethanol, sodium chloride, helium, glucose, sulfuric acid, zinc, methane, ammonia,
  carbon dioxide, titanium, acetone, NaOH, CaCO3
illness: asthma, migraine, malaria, hay fever, anemia, chicken pox, arthritis, insomnia, measles,
  gout
drug: ibuprofen, aspirin, insulin, penicillin, vitamin D, metformin, codeine, folic acid, warfarin
topic: renewable energy, chess openings, urban planning, jazz, data privacy, volcanoes, inflation,
  ancient Egypt, robotics, sleep, ocean pollution, tax law, public health, beekeeping, black holes
event: Boston Tea Party, Battle of Hastings, Meiji Restoration, Gold Rush, Treaty of Utrecht,
  Suez Crisis, Russian Revolution, Siege of Vienna, Great Fire of London, Thirty Years War
language: Swahili, German, Korean, Portuguese, Hindi, Dutch, Arabic, Italian, Polish, Spanish, Thai
currency: EUR, USD, JPY, GBP, CHF, INR, CAD, BRL, SEK, AUD, MXN, KRW
job: nurse, data analyst, electrician, teacher, web developer, chef, accountant, pilot, pharmacist
sport: tennis, rugby, ice hockey, cricket, volleyball, baseball, golf, handball, soccer, cycling
league: Serie A, NHL, Bundesliga, WNBA, Six Nations, MLS, Ligue 1, EuroLeague, IPL, Super Rugby
instrument: cello, flute, bass guitar, trumpet, harp, ukulele, drums, clarinet, banjo, accordion
color: red, navy blue, green, black, orange, light gray, purple, white, teal, yellow
genre: comedy, horror, science fiction, mystery, romance, fantasy, western, thriller, adventure
amenity: parking, wifi, pool, air conditioning, gym, breakfast, garden, sauna, balcony, laundry
field: price, age, height, revenue, rating, region, weight, status, income, humidity, score, email
measure: miles, liters, ounces, kilograms, feet, gallons, meters, pounds, cups, inches, acres, knots
planet: Mars, Venus, Saturn, Europa, Neptune, Titan, Sirius, Mercury, Vega, Pluto, Proxima Centauri
message: Running late, See you at noon, The parcel has arrived, Thanks for your help, Call me back,
  What a wonderful day, The service was slow, Dinner is ready, I loved this film, Good luck today,
  Where is the station, The meeting has moved
day: Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, tomorrow, today, next week
month: January, February, March, April, May, June, July, August, September, October, November,
  December
"""

PATTERNS = {
    "title": ("The {adjective} {noun}", "{adjective} {noun}", "{noun} of the {noun}"),
    "company": ("{noun} Labs", "{adjective} {noun} Inc", "{noun}Soft", "{noun} Motors"),
    "team": ("{city} {noun}s", "{city} United", "{adjective} {noun}s", "FC {city}"),
    "venue": ("{adjective} {noun} Hall", "{noun} Plaza", "{city} Arts Center", "The {noun} Inn"),
    "address": ("{9}{9} {noun} Street", "{9}{9}{9} {adjective} Avenue", "{9} {noun} Road"),
    "code": ("{A}{A}{9}{9}{9}", "{9}{9}{9}{9}{9}", "{A}-{9}{9}{9}{9}", "{A}{9}{9}{A}"),
    "ticker": ("{A}{A}{A}", "{A}{A}{A}{A}"),
    "bases": ("{B}{B}{B}{B}{B}{B}", "{B}{B}{B}{B}{B}{B}{B}{B}{B}"),
    "email": ("{name}@example.com", "{name}{9}@example.org"),
    "file": ("{field}.csv", "data/{noun}.json", "{noun}_{9}.txt", "/home/{name}/{field}.xlsx"),
    "time": ("{9} pm", "{9}:30 AM", "1{9}:00", "0{9}:15"),
    "formula": ("{9}*x + {9}", "x**2 - {9}", "{9}*x**3", "sin({9}*x)"),
}
"""Values that are put together. `9` is a digit, `A` a capital letter and `B` a base of DNA."""

# Names; values; description; ways to say it. Values are a `@pool`, a range, choices, `%`, `$` or
# `flag`, and `*` makes a list of them. A way that starts with `<` stands before the noun. A flag's
# ways say true and false in turn.
_PARAMETERS = """
city location town place; @city; The city; in {} | near {} | around {}
country nation country_name; @country; Name of the country; in {} | for {}
region state province area; @region; The state or region; in {} | across {}
site location landmark spot; @site; The place of interest; at {} | near {}
origin start from_city departure source; @city; Where the trip starts; from {} | leaving {}
destination end to_city arrival; @city; Where the trip ends; to {} | going to {}
stops cities waypoints; @city*; Places to visit; through {} | via {}
address street delivery_address; @address; The street address; at {} | for {}
venue place_name venue_name; @venue; Name of the venue; at {}
date day on_date; date; The date; on {} | for {}
since start_date from_date; date; The first day; from {} | starting {}
until end_date to_date; date; The last day; until {} | ending {}
weekday day when; @day; Which day; for {}
month month_name; @month; The month; in {} | during {}
time start_time hour; @time; The time of day; at {}
year season yr; 1950-2030; The year; in {} | for {} | for the year {}
days num_days period duration; 2-30; Number of days; for {} days | over {} days
past days_back lookback days; 2-90; How many days to go back; in the last {} days
  | for the past {} days
years term time_span duration; 2-30; Length of time in years; over {} years | after {} years
minutes duration max_time length; 5-90; Time in minutes; lasting {} minutes | for {} minutes
seconds time elapsed t; 2-60; Time in seconds; after {} seconds | in {} seconds
nights stay_length num_nights; 2-14; Nights to stay; for {} nights
people guests party_size num_people; 2-12; Number of people; for {} people | for a group of {}
servings portions serves; 2-12; How many it serves; for {} people | that serves {}
limit count max_results top_n number; 2-20; How many results to return; <{} | <the top {}
quantity amount units qty; 2-40; How many are wanted; for {} units | in a batch of {}
radius distance max_distance range; 2-50; Search radius in km; within {} km
  | no more than {} km away
rating min_rating stars; 2.5-4.9; Lowest rating accepted; rated at least {} | with {} stars or more
budget max_price price_limit; $; The most to spend; under {} | for at most {} | on a budget of {}
principal amount initial_amount capital; $; The sum at the start; on {} | starting with {}
rate interest_rate annual_rate; %; The yearly rate; at {} a year | at a rate of {} | at {} interest
age years_old person_age; 18-80; Age in years; for a {} year old | for someone aged {}
weight mass body_weight; 40-120; Weight in kg; weighing {} kg | at {} kg
speed velocity v; 5-120; Speed in m/s; moving at {} m/s | that travels at {} m/s
temperature temp degrees; -20-95; Temperature in Celsius; at {} degrees | at {} C
digits precision decimals round_to; 2-6; Decimal places to keep; to {} decimal places
  | rounded to {} digits
numbers values data samples; 1-99*; The list of numbers; for {} | for the values {}
readings measurements observations; 0.5-40.5*; The measured values; for {} | from the readings {}
number n value num; 10-999; The whole number; for {} | for the number {}
first a num1 x; 2-500; The first number; between {}
second b num2 y; 2-500; The second number; and {}
amount value quantity; 2-900; How much to convert; of {}
from_unit source_unit unit; @measure; The unit to convert from; from {}
to_unit target_unit into; @measure; The unit to convert to; to {} | into {}
from_currency base source; @currency; The currency held; from {}
to_currency target quote; @currency; The currency wanted; to {} | into {}
currency currency_code; @currency; The currency of the result; in {}
language lang target_language; @language; The language to use; in {}
person name figure full_name; @person; Name of the person; for {} | about {}
author writer written_by; @author; The author; by {} | written by {}
musician artist performer band; @musician; The performer; by {} | featuring {}
painter artist creator; @painter; The artist; by {} | made by {}
athlete player player_name name; @athlete; Name of the athlete; for {}
recipient to contact name; @name; Who receives it; to {}
customer client guest_name user; @name; Name of the customer; for {} | under the name {}
attendees participants members; @name*; Who takes part; with {}
email address recipient_email; @email; The email address; to {}
title name work; @title; The title; for '{}' | for "{}" | for {}
label name title; @title; What to call it; called '{}' | named {} | titled "{}"
company company_name business firm; @company; Name of the company; for {} | at {}
ticker symbol stock; @ticker; The ticker symbol; for {}
tickers symbols stocks; @ticker*; The ticker symbols; for {}
team team_name club; @team; Name of the team; for {} | for the {}
opponent rival team2 away_team; @team; The other team; against {} | versus {}
league competition tournament; @league; The league; in the {}
sport game discipline; @sport; The sport; <{} | for {}
id reference code record_id; @code; The identifier; with ID {} | for reference {} | for number {}
account account_id account_number; @code; The account; for account {} | on account {}
product item item_name; @product; The product; for the {}
products items cart; @product*; The items; for {} | with {}
food food_item ingredient; @food; The food; in {} | for {}
ingredients foods items; @food*; The ingredients; with {} | using {}
dish meal recipe_name; @dish; Name of the dish; for {}
cuisine food_type style; @cuisine; The kind of food; <{} | serving {} food
animal species animal_name; @animal; The species; for the {}
plant crop species; @plant; The plant; for {}
substance compound material chemical; @substance; The substance; for {}
illness condition disease; @illness; The medical condition; for {}
drug medicine medication; @drug; Name of the drug; for {}
topic subject query keyword; @topic; What it is about; about {} | on {} | related to {}
topics tags keywords; @topic*; The subjects to cover; about {} | covering {}
event event_name name; @event; The historical event; for the {}
job role position occupation; @job; The job title; for a {} | as a {}
instrument instrument_type; @instrument; The instrument; for {} | <{}
color colour shade; @color; The color; in {} | <{}
colors palette; @color*; The colors to use; in {} | using {}
genre category kind; @genre; The genre; <{} | in the {} genre
amenities features facilities; @amenity*; What it must have; with {} | offering {}
column field variable; @field; The column to use; by {} | on the {} column
columns fields variables; @field*; The columns to use; with the columns {} | using {}
planet body object_name; @planet; The celestial body; for {}
text message content body; @message; The text; saying '{}' | with the text "{}"
sentence text phrase input; @message; The text to process; for '{}' | for the sentence "{}"
file path filename source; @file; Path of the file; from {} | for the file {}
sequence dna strand; @bases; The DNA sequence; for {} | in the sequence {}
formula expression function; @formula; The function of x; for {} | for f(x) = {}
units unit_system system; metric,imperial; The units of the result; in {} units
scale unit temp_unit; celsius,fahrenheit,kelvin; The temperature scale; in {}
cabin travel_class seat_class; economy,business,first; The class of travel; in {} class | <{} class
mode transport travel_mode; car,bus,train,bike; How to travel; by {}
size portion; small,medium,large; The size; <{} | in size {}
level difficulty skill; beginner,intermediate,advanced; How hard it is; <{} | at {} level
priority urgency; low,normal,high; How urgent it is; with {} priority
format file_type output; pdf,csv,json,html; The output format; as {} | in {} format
order sort direction; ascending,descending; The sort order; in {} order
sort_by ranking; price,distance,rating,date; What to sort by; sorted by {} | ordered by {}
frequency interval period; daily,weekly,monthly,yearly; How often; <{} | on a {} basis
diet restriction; vegan,gluten_free,low_carb,halal; The dietary need; <{} | for a {} diet
room room_type; single,double,twin,family; The type of room; with a {} room
payment pay_with method; credit_card,cash,bank_transfer; How to pay; paying by {}
platform device system; Windows,Android,iOS,Linux; The platform; on {} | for {}
method algorithm; linear,cubic,nearest; The method to use; using the {} method
gender sex; male,female; The gender; for a {} patient
fuel engine; petrol,diesel,electric,hybrid; The kind of engine; <{} | with a {} engine
details detailed verbose full; flag; Whether to give details; in full detail | without details
  | including all details | as a brief summary
tax include_tax with_tax; flag; Whether tax is included; including tax | before tax
open open_now only_open; flag; Only places that are open; that are open now | open or not
pets pet_friendly allow_pets; flag; Whether pets are allowed; with pets allowed | with no pets
direct nonstop direct_only; flag; Whether to avoid changes; with no stops | with stops allowed
notify send_alert confirm; flag; Whether to send a notice; and notify me | without notifying me
private is_private hidden; flag; Whether it is private; and keep it private | and make it public
insured insurance add_insurance; flag; Whether to add insurance; with insurance | without insurance
images include_images photos; flag; Whether to show photos; with photos | without photos
delivery deliver; flag; Whether it is delivered; with delivery | without delivery
adjusted adjust_inflation real_terms; flag; Whether to adjust for inflation; adjusted for inflation
  | ignoring inflation
"""

# Action; module; object; parameters, with `?` before the optional. `a/b:unit` is a quantity of the
# function's own, with its names, and `#` as its unit makes it a count.
_FUNCTIONS = """
compute; geometry; the capacity of a silo; radius/r:cm height/h:cm ?digits
find; travel; ferry crossings; origin destination ?date ?pets
get; climate; the pollen level; city ?days ?details
book; dining; a dinner table; venue people time ?date
compute; finance; the growth of savings; principal rate years ?adjusted
create; calendar; a team meeting; attendees date ?time ?minutes ?private
get; sports; the goal tally; athlete year ?league
find; kitchen; soup recipes; ingredients ?diet ?limit
compute; physics; the momentum of a cart; weight speed ?digits
get; history; the timeline; event ?language ?details
send; messaging; a text message; recipient text ?priority
find; housing; rental flats; city bedrooms/rooms:# ?budget ?pets
compute; stats; the trimmed mean; numbers ?trim/cutoff:% ?digits
get; markets; the closing price; ticker ?date ?currency
run; units; a quantity conversion; amount from_unit to_unit ?digits
get; wildlife; the migration range; animal ?month ?region
find; library; novels; author ?genre ?language ?limit
compute; electronics; the power of a heater; voltage/volts:V current/amps:A ?efficiency:%
order; shop; a gift box; products ?address ?delivery
predict; farming; the harvest size; plant field_area/area:hectares ?rainfall/rain:mm
get; music; the album list; musician ?year ?format
compute; health; the daily water need; weight age ?gender ?units
find; courts; court rulings; topic region ?year ?details
set; home; the thermostat; temperature ?time ?notify
get; census; the birth rate; country year ?details
compute; geometry; the area of a trapezoid; top/side_a:m bottom/side_b:m height/h:m
book; travel; a train ticket; origin destination date ?cabin ?people
get; chemistry; the melting point; substance ?scale ?pressure:kPa
create; charts; a scatter plot; file columns ?color ?label
find; art; sketches; painter ?year ?venue ?images
compute; math; the shared factors; first second
get; games; the high score; title ?platform ?level
run; text; a tone check; sentence ?language ?details
find; food; street food stalls; city ?cuisine ?rating ?open
compute; loans; the monthly instalment; loan/loan_amount:$ rate years ?deposit/down_payment:$
get; space; the orbital period; planet ?units ?digits
cancel; orders; a subscription; account ?date ?notify
get; sports; the match result; team opponent ?date ?league
compute; biology; the share of purines; sequence ?digits
find; jobs; job openings; job city ?salary/min_salary:$ ?past
get; pharmacy; the safe dose; drug age ?weight
create; music; a playlist; musician label ?minutes ?private
compute; travel; the journey time; origin destination ?mode
find; news; headlines; topic ?past ?country ?limit
get; business; the staff count; company ?year ?country
compute; physics; the force on a spring; stiffness/k:N/m stretch/extension:cm
book; hotels; a guest house; city nights ?room ?since ?people
get; nutrition; the fiber content; food portion/serving_size:grams
run; data; a cluster analysis; file clusters/groups:# ?columns
predict; sports; the final ranking; team league ?year
get; people; the biography; person ?language ?details
compute; calculus; the slope of a curve; formula point/x_value: ?digits
find; outdoors; camp sites; site ?radius ?amenities ?pets
send; mail; an invoice; email total/amount:$ ?currency ?format
get; geo; the elevation; site ?units
compute; retail; the sale price; list_price/price:$ discount/reduction:% ?tax
play; media; a film; label ?language ?volume/loudness:%
find; health; clinics; illness city ?radius ?open
get; banking; the account statement; account since until ?format
compute; chemistry; the mass of a sample; substance moles/amount:mol ?digits
create; tasks; a reminder; text weekday ?time ?priority
get; film; the cast list; title ?year ?images
compute; stats; the spread of a sample; readings ?digits
order; food; a takeaway meal; dish address ?size ?payment
find; education; evening courses; topic ?level ?city ?budget
get; transit; the bus timetable; address ?weekday ?time
compute; optics; the power of a lens; focal_length/focus:mm ?refractive_index/index:
run; money; a currency exchange; amount from_currency to_currency ?date
predict; markets; the share price; ticker days ?method
get; garden; the watering schedule; plant ?month ?region
find; events; live shows; musician city ?month ?budget
compute; building; the cost of a fence; length/fence_length:m unit_price/price:$ ?gates:# ?tax
set; devices; an alarm; time ?weekday ?label
get; law; the case summary; id ?year ?details
create; design; a poster; label colors ?size ?format
compute; probability; the odds of a streak; tosses/trials:# wins/successes:# ?chance/p:%
find; shop; special offers; product ?budget ?sort_by
get; weather; the wind report; city ?days ?units
book; cars; a rental van; city days ?fuel ?insured
get; sports; the league table; league year ?limit
compute; energy; the output of a turbine; blade_length/radius:m wind_speed/speed:m/s ?efficiency:%
run; lists; a merge sort; numbers ?order
find; research; journal papers; topics ?year ?limit ?sort_by
get; property; the land value; address ?year ?adjusted
send; shipping; a parcel; destination weight ?priority ?insured
predict; ecology; the herd size; animal population/initial_size: growth_rate/growth:% years
get; language; the translation; sentence language
compute; fitness; the energy burned; sport minutes weight ?age
find; music; sheet music; instrument ?level ?musician
create; accounts; a user profile; customer ?language ?private
get; economy; the jobless rate; country ?year ?frequency
compute; physics; the height of a rocket; thrust/force:N mass/m:kg seconds ?gravity/g:m/s^2
cancel; travel; a reservation; id ?customer ?notify
find; museums; exhibitions; city ?topic ?month ?open
get; support; the ticket status; id ?details
compute; geometry; the diagonal of a box; length/l:inches width/w:inches depth/d:inches ?digits
order; print; business cards; company quantity ?color ?delivery
get; markets; the dividend history; tickers ?years ?currency
run; stats; a trend test; readings ?significance/alpha:% ?method
find; games; board games; players:# ?genre ?minutes ?rating
get; ocean; the tide height; site date ?time ?units
compute; tax; the tax owed; income/earnings:$ region ?dependents/children:# ?year
create; travel; a road trip plan; stops days ?budget ?mode
get; kitchen; the oven time; dish ?servings ?temperature
predict; housing; the rent of a flat; floor_area/size:sqm city ?bedrooms/rooms:#
book; health; a dental checkup; customer date ?time ?notify
get; history; the ruler; country year ?details
compute; math; the digit sum; number ?base/radix:
find; travel; night flights; origin destination ?date ?cabin ?direct
set; home; the lights; color ?brightness/level:% ?minutes
get; medicine; the common symptoms; illness ?age ?language
compute; business; the profit margin; revenue/sales:$ costs/expenses:$ ?tax
run; files; a backup; file ?frequency ?notify
get; books; the page count; title ?author
find; nature; nesting grounds; animal region ?month ?images
compute; fluids; the flow in a pipe; diameter/bore:mm pressure/pressure_drop:kPa ?viscosity:cP
order; grocery; a weekly basket; ingredients ?address ?weekday ?payment
get; sports; the career record; athlete ?sport ?details
create; reports; a sales report; company since until ?format
predict; weather; the snow depth; site days ?units
find; cars; used cars; budget ?fuel ?color ?city
get; astronomy; the rising time; planet city ?date
compute; audio; the pitch of a string; length/string_length:cm tension/force:N ?density:g/m
send; banking; a payment; recipient sum/amount:$ ?currency ?date
get; inventory; the stock level; product ?city ?color
run; database; a table query; columns ?column ?order
find; sports; coaches; sport city ?level ?rating
compute; investing; the yield of a bond; face_value/par:$ coupon/coupon_rate:% years ?frequency
get; art; the auction record; painter ?currency ?adjusted
book; events; concert seats; musician seats/tickets:# ?city ?date
create; security; a passphrase; words:# ?digits/numerals:# ?language
get; geo; the time zone; city ?date
compute; thermal; the heat loss of a wall; area/surface:sqm thickness/depth:cm temperature
find; charity; volunteer groups; topic city ?radius
get; payroll; the median wage; job ?region ?year ?tax
play; audio; a podcast; topic ?minutes ?language
predict; business; the customer churn; company ?years ?discount:%
get; genetics; the mirror strand; sequence ?details
compute; travel; the fuel cost; distance/trip_length:km consumption/usage:liters ?price/fuel_price:$
find; hotels; beach resorts; country amenities ?rating ?budget
"""

ACTIONS = {
    "compute": ("calculate", "compute", "determine", "find", "estimate", "get"),
    "get": ("get", "fetch", "retrieve", "check", "find", "show"),
    "predict": ("predict", "forecast", "estimate", "project"),
    "find": ("find", "search", "list", "locate", "suggest", "get"),
    "book": ("book", "reserve", "arrange"),
    "order": ("order", "buy", "purchase"),
    "create": ("create", "make", "generate", "prepare"),
    "send": ("send", "dispatch", "submit"),
    "run": ("run", "perform", "start", "do"),
    "set": ("set", "adjust", "configure"),
    "cancel": ("cancel", "stop", "remove"),
    "play": ("play", "stream", "start"),
}
"""The verbs of each, for names, descriptions and requests alike."""

# Of each list of wordings, the last two serve development and test.
COMMANDS = (
    *("{verb} {it}.", "{verb} {it}.", "{verb} {it}", "Please {verb} {it}.", "Can you {verb} {it}?"),
    *("I want to {verb} {it}.", "Help me {verb} {it}.", "Could you {verb} {it}, please?"),
    *("I need to {verb} {it}.", "I'm trying to {verb} {it}.", "I'd like you to {verb} {it}."),
    *("Would you {verb} {it} for me?", "Go ahead and {verb} {it}."),
)
QUESTIONS = (
    *("What is {it}?", "What's {it}?", "Tell me {it}.", "Give me {it}.", "What would {it} be?"),
    *("I'd like to know {it}.", "What was {it}?", "Do you know {it}?", "I wonder about {it}."),
)
"""For a function that answers with one thing."""
QUANTITIES = (
    ("with", "a {label} of {value}"),
    ("with", "{label} {value}"),
    ("given", "a {label} of {value}"),
    ("if", "the {label} is {value}"),
    ("where", "{label} = {value}"),
    ("for", "{value} {label}"),
    ("when", "its {label} is {value}"),
    ("assuming", "{value} as the {label}"),
    ("taking", "the {label} to be {value}"),
)
"""The word before them all, and how each is said."""
STATEMENTS = (
    *("The {label} is {value}.", "My {label} is {value}.", "Use {value} as the {label}."),
    *("{label}: {value}.", "Assume that the {label} is {value}."),
    *("The {label} should be {value}.", "Take {value} for the {label}."),
)
OPENINGS = (
    *("Hi!", "Quick question.", "This is for a school project.", "I'm planning ahead."),
    *("My boss asked me about this.", "I have 2 things to do today, and here is the first."),
    *("Sorry to bother you.", "One more thing."),
)


@dataclass(frozen=True)
class Parameter:
    names: tuple[str, ...]
    values: str
    description: str = ""
    ways: tuple[str, ...] = ()
    """None for a quantity, which is said by its name."""
    unit: str = ""


@dataclass(frozen=True)
class Function:
    action: str
    module: str
    subject: str
    required: tuple[Parameter, ...]
    optional: tuple[Parameter, ...]


def _rows(table: str, separator: str) -> list[list[str]]:
    return [row.split(separator) for row in table.strip().replace("\n  ", " ").splitlines()]


def _parameter(entry: str) -> Parameter:
    names, is_quantity, unit = entry.removeprefix("?").partition(":")
    if not is_quantity:
        return _SHARED[names]
    values = {"#": "2-12", "$": "$", "%": "%"}.get(unit)
    return Parameter(tuple(names.split("/")), values or "quantity", unit=unit)


def _function(action: str, module: str, subject: str, entries: str) -> Function:
    required = tuple(_parameter(entry) for entry in entries.split() if entry[0] != "?")
    optional = tuple(_parameter(entry) for entry in entries.split() if entry[0] == "?")
    return Function(action, module, subject, required, optional)


VALUES = {pool: values.split(", ") for pool, values in _rows(_VALUES, ": ")}
_SHARED = {
    names.split()[0]: Parameter(tuple(names.split()), values, description, tuple(ways.split(" | ")))
    for names, values, description, ways in _rows(_PARAMETERS, "; ")
}
FUNCTIONS = [_function(*row) for row in _rows(_FUNCTIONS, "; ")]
