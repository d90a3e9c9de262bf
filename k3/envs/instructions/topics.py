"""What generated requests are about: each topic, with three sentences for its demonstrations."""

_TOPICS = """
bees: Bees carry pollen from flower to flower. In summer, one hive holds thousands of bees. They
  turn sweet nectar into honey.
volcanoes: Volcanoes form where molten rock reaches the surface. Some volcanoes sleep for centuries.
  Over time, their ash makes rich soil.
coffee: Coffee is brewed from dark roasted beans. For many people, coffee starts the day. Its bitter
  taste softens with milk.
chess: Chess rewards patience and careful planning. In chess, each side has sixteen pieces. The game
  ends when a king is trapped.
camping: Camping means nights under the open sky. Pack a tent, a lamp and warm socks. Good camping
  leaves no litter behind.
libraries: Libraries lend books to everyone for free. Inside, readers find quiet desks. Many
  libraries also run evening classes.
the moon: The moon circles our planet every month. Its pull raises the ocean tides. With no air, the
  moon stays silent.
bicycles: Bicycles are a cheap and clean way to travel. In cities, bicycles often beat cars. Riding
  one keeps your legs strong.
bread: Bread needs only flour, water and yeast. The dough rises slowly in a warm place. Fresh bread
  has a crisp golden crust.
sleep: Sleep lets the body repair itself. Most adults need eight hours of sleep. A dark, cool room
  helps a lot.
penguins: Penguins are birds that swim but cannot fly. In winter, penguins huddle for warmth. They
  hunt fish in icy water.
gardening: Gardening teaches patience and steady care. Seeds need light, water and good soil. Even a
  balcony has room for gardening.
jazz: Jazz grew up in the clubs of New Orleans. In jazz, players invent as they go. Its rhythm makes
  people tap their feet.
recycling: Recycling turns old waste into new goods. First, sort the glass from the paper. Recycling
  metal saves plenty of energy.
trains: Trains move crowds quickly between cities. Today, most trains run on electric power. A
  window seat offers the best view.
rain: Rain falls when clouds grow too heavy. Without rain, crops would soon wither. It fills our
  rivers and lakes.
football: Football is played by two teams of eleven. To win, a side must score more goals. Fans
  follow football all over the world.
saving money: Saving money starts with a simple budget. Each month, put a little aside. Money in the
  bank slowly earns interest.
robots: Robots do dull and dangerous jobs for us. In factories, robots weld car frames. Sensors tell
  them what lies ahead.
tea: Tea is made by soaking dried leaves. Green tea tastes light, fresh and grassy. A warm cup calms
  the mind.
deserts: Deserts get very little rain each year. At night, deserts can turn bitterly cold. Cactus
  plants store water to survive.
dogs: Dogs are loyal and playful friends. Every day, dogs need a long walk. Their noses pick up the
  faintest smell.
painting: Painting turns a blank canvas into a scene. Start with red, yellow and blue. Regular
  painting trains the eye.
the internet: The internet links computers across the globe. Messages arrive within a second. For
  news, most people now use the internet.
running: Running builds a strong and healthy heart. At first, keep the pace gentle. Good shoes make
  running safer.
castles: Castles guarded land with thick stone walls. Many castles had towers, gates and moats.
  Tourists now wander through their halls.
pizza: Pizza first became popular in Naples. A classic pizza has tomato, cheese and basil. It bakes
  fast in a hot oven.
whales: Whales are the largest animals alive. Like us, whales breathe air. Their songs travel far
  under water.
solar power: Solar power turns sunlight into electricity. Once fitted, the panels need little care.
  Batteries store the power for the night.
friendship: Friendship grows from trust and shared time. In hard times, friendship matters most. A
  kind word can keep it alive.
mountains: Mountains rise where great plates collide. Near the top, the air is thin. Snow covers
  high mountains all year.
photography: Photography captures a moment with light. At dawn, the colors look softer. A phone is
  enough to learn photography.
cats: Cats are quiet hunters with sharp claws. Most days, cats nap for hours. They purr when they
  feel safe.
job interviews: Job interviews go better with practice. Arrive early, smile and listen well. Good
  interviews end with your own questions.
forests: Forests shelter countless plants and animals. As they grow, trees absorb carbon. Healthy
  forests keep our water clean.
chocolate: Chocolate comes from the seeds of the cacao tree. Dark chocolate is rich, smooth and
  bitter. It melts easily in the hand.
airplanes: Airplanes stay up because their wings create lift. Today, airplanes cross oceans in
  hours. Pilots check the weather before each flight.
yoga: Yoga joins slow movement with deep breathing. Over time, yoga loosens stiff muscles. All you
  need is a mat.
ancient Rome: Ancient Rome ruled a vast empire. Rome built roads, baths and arenas. Its laws still
  shape ours.
swimming: Swimming works almost every muscle. In water, the joints carry less weight. Swimming
  lessons can save lives.
autumn: Autumn paints the leaves red and gold. In autumn, the days grow shorter. Farmers bring in
  the last harvest.
smartphones: Smartphones put a computer in every pocket. They hold maps, music and photos. Most
  smartphones need a daily charge.
rivers: Rivers carry fresh water to the sea. Long ago, towns grew beside rivers. Their floods leave
  fertile mud.
guitars: Guitars usually have six tight strings. With three chords, you can play a song. Electric
  guitars need an amplifier.
museums: Museums protect treasures from the past. On weekends, families fill the halls. Many museums
  offer free tours.
soup: Soup is a warm and simple meal. Start with onions, carrots and stock. Most soup tastes better
  the next day.
dinosaurs: Dinosaurs roamed the earth for millions of years. Some dinosaurs had horns, spikes or
  feathers. We know them from their fossils.
remote work: Remote work removes the daily commute. At home, a tidy desk helps you focus. Short
  calls keep remote teams close.
snow: Snow is made of tiny ice crystals. After a storm, snow muffles every sound. Children rush out
  with their sleds.
poetry: Poetry says much in very few words. Read aloud, it sounds like music. Not all poetry has to
  rhyme.
bridges: Bridges carry roads over rivers and valleys. Modern bridges use steel, cable and concrete.
  Engineers inspect them every year.
apples: Apples ripen on the tree in early fall. Apples can be red, green or yellow. They keep for
  months in a cool cellar.
Mars: Mars is a cold and dusty planet. Long ago, water flowed on Mars. Rovers now study its red
  rocks.
teamwork: Teamwork lets a group solve hard problems. With clear roles, nobody feels lost. Honest
  feedback makes teamwork stronger.
horses: Horses once pulled our carts and plows. At a gallop, horses are very fast. They can doze
  while standing up.
vaccines: Vaccines train the body to fight disease. Thanks to vaccines, smallpox is gone. One small
  dose can protect for years.
beaches: Beaches form where waves drop their sand. At low tide, crabs and shells appear. Clean
  beaches draw many visitors.
movies: Movies tell stories with pictures and sound. At first, all movies were silent. A good ending
  stays with you.
owls: Owls hunt mice in the dark. With soft feathers, owls fly silently. Their large eyes gather
  faint light.
passwords: Passwords keep strangers out of your accounts. Make them long, random and unique. Never
  share your passwords by email.
Japan: Japan is a chain of islands in Asia. In spring, cherry trees bloom across Japan. Fast trains
  link its busy cities.
breakfast: Breakfast gives you energy for the morning. Try oats, eggs or fresh fruit. A good
  breakfast takes only minutes.
lighthouses: Lighthouses warn ships away from rocks. At night, their beams sweep the sea. Most
  lighthouses now run without keepers.
dancing: Dancing lifts the mood and warms the body. To begin, just follow the beat. Every culture
  enjoys dancing.
electric cars: Electric cars run quietly on stored energy. At home, they charge overnight. These
  cars give off no exhaust.
elephants: Elephants live in close family herds. With their trunks, elephants lift heavy logs. They
  remember distant water holes.
maps: Maps show the world from above. Old maps were drawn slowly, by hand. A scale tells you the
  real distance.
cheese: Cheese is made by curdling fresh milk. As it ages, cheese gains flavor. Some kinds ripen in
  damp caves.
thunderstorms: Thunderstorms build on hot and humid days. First comes the flash, then the rumble.
  Stay indoors until thunderstorms pass.
learning languages: Learning languages opens doors to other cultures. Each day, practice a few
  words. Children pick up languages quickly.
coral reefs: Coral reefs are built by tiny animals. Fish, crabs and turtles shelter there. Warm seas
  can bleach the coral.
clocks: Clocks divide the day into equal hours. Early clocks used sand, water or weights. The best
  ones now count atomic beats.
farming: Farming feeds nearly everyone on earth. In spring, the fields are sown. Machines have made
  farming much faster.
birthdays: Birthdays mark another year of life. Friends bring cards, gifts and cake. The best
  birthdays are shared.
spiders: Spiders spin webs from strong silk. Unlike insects, spiders have eight legs. Most of them
  are harmless to people.
sailing: Sailing uses the wind to move a boat. Before you leave, check the forecast. Calm lakes are
  ideal for sailing.
rice: Rice grows in warm flooded fields. Across Asia, rice is eaten daily. The grains swell as they
  boil.
stars: Stars are huge balls of glowing gas. Far from towns, more stars appear. Sailors once steered
  by their light.
pianos: Pianos make sound when hammers strike strings. Most pianos have black and white keys. Once a
  year, they need tuning.
hiking: Hiking takes you deep into quiet country. Carry water, snacks and a map. Sturdy boots make
  hiking easier.
glaciers: Glaciers are slow rivers of ancient ice. As they move, glaciers carve valleys. Many are
  shrinking every year.
markets: Markets bring buyers and sellers together. By dawn, the stalls are full. Local markets sell
  the freshest food.
butterflies: Butterflies begin life as hungry caterpillars. In the sun, butterflies warm their
  wings. They sip nectar through a long tongue.
knitting: Knitting turns soft wool into warm clothes. To start, try a simple scarf. Many people find
  knitting restful.
"""


def _read(table: str) -> dict[str, list[str]]:
    rows = (row.split(": ") for row in table.strip().replace("\n  ", " ").splitlines())
    return {topic: text.replace(". ", ".\n").splitlines() for topic, text in rows}


TOPICS = _read(_TOPICS)
