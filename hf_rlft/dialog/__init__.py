"""Visual dialog: a questioner and an answerer learn together to pick out an image (arXiv 2107.05250).

INPUT is an image id, a picture, a .npy file of regions, or `drawn`, to a game as text, .txt or .json. It takes --seat
questioner or answerer, --caption TEXT, --data PATH, --rounds N and --temperature T.
"""
