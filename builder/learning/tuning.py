"""The recipe's constants, each with its reason. What depends on `--effort` is in `builder.options`."""

REVISION = 2  # names every cached stage: raise it with any change to what training or an attack computes

# Hardening
HARDENING_BATCH = 64
WHOLE_IMAGE_SHARE = 0.85  # the rest is attacked in a region, as the SAR paper's attacks are
HARDENING_STEP = 1.25  # of the budget: one such step from a random start (Wong et al., 2020)
RIGHT_UNDER_ATTACK = 0.7  # under this, a larger budget would cost the clean accuracy that the agreement test needs
RAMP = 0.15  # the budget can cross its whole range in this share of training
SCATTERED_SHARE = 0.3  # of each batch also gets scatterers, which no small budget covers
GAIN_JITTER = 0.1  # in log brightness: darker images otherwise lose their margin, and more jitter costs robustness
SOFTENED_SHARE = 0.2  # of each batch: a trunk with fine blocks otherwise relies on speckle, and rejects blurred images
VIEWS = 0.5, 0.75  # of each side, about the centre: tried in this order, before settling for the whole image
SCOUT_SAMPLES = 9600  # the training that each view gets
SCOUT_TIMES = 7  # views are tried only if the real training is this much longer
SCOUT_IMAGES = 256
MOST_DOUBT = 0.3  # a view must settle most of the label at once; a hard task needs every pixel
ADDED_DOUBT = 0.1  # over the whole image's: short trainings differ by about half of this by chance
SHORTEST_EPOCH = 1000  # a small set is repeated up to this, or the twin would get too few steps
MIRROR_SAMPLE = 24, 96  # the fewest and most images on which the classifier shows whether mirroring keeps labels
MIRROR_AGREEMENT = 0.9  # most photographs pass this, and writing does not

# Pretrained trunks
SMALLEST_PRETRAINED = 32  # pixels a side: such networks shrink an image this many times
FEWEST_TO_SCOUT = 2  # training images of each class, without which nothing can be learned from nothing
FEWEST_TO_TUNE = 8  # of each class: with fewer, fine-tuning forgets more than it learns
ACCURATE_SIDE, LARGEST_SIDE = (
    128,
    224,
)  # small networks lose much below the first, and gain nothing past the second
PRETRAINED_COST = 0.065  # of the classifier's multiply-accumulates: depthwise layers take twice their share of time
HARDENED_SIDE = 112  # fewer pixels give an attacker less to work with
DISTILLED_PER_ATTACK_IMAGE = 10  # each costs one pass of the classifier
SAME_CLASSES = 0.3  # the correlation of two networks' logits; it is about 0 for other classes, or another order
# Of a fresh trunk's samples: for the accurate trunk, and for the hardened one. Trained longer, the second grows sure of
# its mistakes, and its cut has to be laxer.
TRANSFER_SHARES = 0.08, 0.17
TRANSFER_VALUES = 5e8  # bounds the pixels that either trains on
TRANSFER_BATCH = 32
KEEPING_RATE, RELEARNING_RATE = 2e-4, 1e-3  # where the pretrained features serve, and where they must change
TRANSFER_RAMP = 0.25  # of training, over which the budget rises
SMOOTHING = 0.05  # of the labels: it keeps margins on one scale, and one-step attacks from losing their gradient

# FED
ENERGY_GAP = 4.0  # the least distance between the hinge's bounds, in nats
BRANCH_BATCH = 40  # benign images, and as many perturbed ones
BRANCH_SIDE = 128  # the branch is convolutional, so it learns as well from crops of larger images
PAIRED = 14  # of those benign images are the originals of perturbed ones, so that only the perturbation differs
JPEG_QUALITIES = 60, 96  # what cameras and messengers save
SMALL_SIDE = 64  # a step on such images is cheap and shows the energy branch few patches, so it gets twice the steps
BANK_PER_ATTACK_IMAGE = 10  # a gradient costs far less than a set of attacks
BANK_VALUES = 2**25  # bounds the bank's memory

# FED of the classifier
CLASSIFIER_FED_SHARE = 0.2  # of the twin's FED steps: each runs the large network
CLASSIFIER_RATE = 2e-3  # of each weight tensor's root mean square; the paper's 1e-6 is too slow to fit its own examples
CLASSIFIER_BATCH = 12  # benign images, and as many examples
CLASSIFIER_WEIGHT = 0.5  # lambda: cross-entropy is near 0 on training images, so the hinge can have more
CLASSIFIER_EXAMPLES = {"FGSM": 8, "BIM": 8, "CW": 3}  # tries per attack image, fewer where they cost more
FRESH_SHARE = 0.25  # of each batch's examples are made against the weights of that step
LEVEL_IMAGES = 256  # show the usual energy
LEVEL_RIDGE = 0.005  # with less, benign energies spread, and hide the faintest attacks

# The tests
# Of the false alarms: agreement, texture, familiarity. Only agreement hinders an attacker who holds the bundle, and
# it gains from every flag that it is allowed. What the other two catch mostly lies far from clean images.
SHARES = 0.7, 0.25, 0.05
PAIR_SHARES = 0.85, 0.12, 0.03  # with two trunks: the accurate one needs few flags, and the hardened one all it can get
# Of the agreement test's, with one pretrained trunk and with two: the margin, the divergence, the hardened margin.
# An attack that barely flips the label leaves the divergence small, so one trunk leans on its margin.
CUTS = {1: (0.8, 0.2, 0.0), 2: (0.1, 0.15, 0.75)}
TAIL = 0.1  # the share of benign images from which a score's exponential tail is estimated
FAMILIAR_IMAGES = 4000  # enough for the covariance of some hundreds of features
RIDGE = 0.01  # of a feature's variance: directions with less would magnify the differences between runtimes
BENIGN_PER_ATTACK_IMAGE = 10  # a benign image costs one pass, and a set of attacks about a hundred
FEWEST_FOR_OWN_EXPERT = 20  # kinds with fewer examples share an expert with their family
FEWEST_EXAMPLES = 3  # for any expert
UNUSUAL_ODDS = -1.3  # at the start of the tail; even odds then lie beyond all but 3% of benign images
