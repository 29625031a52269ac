"""The tasks that take images. A module that assigns `TASK` is one task, and these serve several:

processor, model       The base classes.
features, resizing     Turn a decoded image into a network's tensors.
pixel_bytes            The compact form in which those tensors cross between the stages.
clip, clip_library     CLIP and its like, on the fast path and on the library path.
sentence_clip          The same, when sentence-transformers has saved it.
pixel_maps             What segmentation and depth estimation share.
padded_square          Prepares a large image for OWLv2.
"""
