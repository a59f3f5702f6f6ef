"""A tiny Keras image classifier, and the scores that Keras itself gives."""

import io
import os

import pytest

os.environ["KERAS_BACKEND"] = "tensorflow"


@pytest.fixture(scope="session")
def classifier():
    """Scores a colour image 12 high and 16 wide. Its dropout must be off when it is served."""
    import keras

    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((12, 16, 3)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(4, 3),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.5),
            keras.layers.Flatten(),
            keras.layers.Dense(5, activation="softmax"),
        ]
    )


@pytest.fixture(scope="session")
def classifier_dir(classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    classifier.save(folder / "model.keras")
    return folder


@pytest.fixture(scope="session")
def scores_alone(classifier):
    """What Keras itself makes of one image file."""
    import keras

    def scores(content, scale=1, **how):
        image = keras.utils.load_img(io.BytesIO(content), target_size=(12, 16), **how)
        pixels = keras.utils.img_to_array(image) * scale
        return pytest.approx(classifier.predict(pixels[None], verbose=0)[0].tolist(), abs=1e-5)

    return scores
