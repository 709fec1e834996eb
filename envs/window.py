"""The on-screen window. pygame owns it, so no env holds anything that cannot be pickled."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled


@cache
def _pygame_and_clock() -> tuple[Any, Any]:
    try:
        import pygame
    except ImportError as error:
        raise DependencyNotInstalled(
            'A window needs pygame: pip install "sb3-double-dueling[render]"'
        ) from error
    return pygame, pygame.time.Clock()


def show(frame: np.ndarray, title: str, fps: float) -> bool:
    """Show a frame, opening the window if need be, and wait for the next frame's turn.

    :param frame: RGB image of shape (height, width, 3).
    :param title: The window's title.
    :param fps: Frames per second.
    :return: False if the user asked to close the window.
    """
    pygame, clock = _pygame_and_clock()
    pygame.display.init()
    image = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
    screen = pygame.display.get_surface()
    if screen is None or screen.get_size() != image.get_size():
        screen = pygame.display.set_mode(image.get_size())
    pygame.display.set_caption(title)
    screen.blit(image, (0, 0))
    pygame.display.flip()
    clock.tick(fps)
    return all(event.type != pygame.QUIT for event in pygame.event.get())


def has_screen() -> bool:
    """Return whether a window would be seen. With no display, SDL draws off screen and does not say so."""
    pygame, _ = _pygame_and_clock()
    try:
        pygame.display.init()
    except pygame.error:
        return False
    return pygame.display.get_driver() != "offscreen"


def close() -> None:
    """Close the window, if one is open."""
    _pygame_and_clock()[0].display.quit()
