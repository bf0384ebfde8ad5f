"""Who made each public source and on what terms, for model cards."""

SYNTHETIC_SOURCE = "synthetic_phantoms"
SIMULATED = "simulated_"  # Starts the name of a source's copies with simulated faults.

_CREDITS = {
    SYNTHETIC_SOURCE: "Synthetic drawings made by this kit. Scores on them say nothing about real "
    "films.",
    "nih": "ChestX-ray14, NIH Clinical Center (Wang et al., CVPR 2017; "
    "nihcc.app.box.com/v/ChestXray-NIHCC). Free to use with attribution. Its authors mined the "
    "labels from reports, so some are wrong.",
    "nih_expert": "ChestX-ray14 films (NIH Clinical Center) labelled by radiologists for Google "
    "(Nabulsi et al., Scientific Reports 2021). For research and education only.",
    "nih_rsna": "ChestX-ray14 (Wang et al., CVPR 2017; NIH Clinical Center), its mined labels "
    "overruled by the radiologists of the RSNA Pneumonia Detection Challenge (Shih et al., 2019). "
    "Both are free to use with attribution.",
    "nih_model_labelled": "ChestX-ray14 films (NIH Clinical Center) whose faults were labelled by "
    "a model, at 256 px. No radiographer has checked the labels.",
    "unifesp_model_labelled": "UNIFESP X-ray Body Part Classifier (CC BY-NC-SA), used for "
    "thresholds and tests only. A model labelled its faults; no radiographer has checked them.",
    "nih_cropped": "ChestX-ray14 films (NIH Clinical Center) cropped at fixed fractions, without "
    "the simulator, and then model-labelled.",
    "chexpert": "CheXpert, Stanford University (Irvin et al., 2019), under its own use agreement.",
    "mimic": "MIMIC-CXR-JPG (Johnson et al., 2019), under PhysioNet's credentialed use agreement.",
    "rsna_pneumonia": "RSNA Pneumonia Detection Challenge (Shih et al., 2019): radiologists' "
    "labels for ChestX-ray14 films of the NIH Clinical Center. It has no patient ids.",
    "vindr": "VinDr-CXR, Vingroup Big Data Institute (Nguyen et al., arXiv:2012.15029), under its "
    "own use agreement, for research and education. It has no patient ids.",
    "padchest": "PadChest, Hospital San Juan and the University of Alicante (Bustos et al., "
    "arXiv:1901.07441), under its own use agreement. Its authors' model made most of the labels.",
    "openi": "The Indiana University chest X-ray collection, from Open-i at the National Library "
    "of Medicine (Demner-Fushman et al., JAMIA 2016). CC BY-NC-ND 4.0: for non-commercial use, and "
    "not to be passed on.",
    "kermany": "Films of children. Kermany, Zhang and Goldbaum (2018), CC BY 4.0.",
    "wingspan": "Films and outlines from Wingspan. Dong et al. (MICCAI 2018), MIT licence.",
    "tb_sakha": "Believed to be Sakha-TB (Pchelintsev et al., 2022), CC BY 4.0; we have its "
    "identity and terms at second hand. It has no patient ids.",
    "covid_hannover": "COVID-19 films only. Hannover Medical School, CC BY 3.0.",
    "covid_cases": "Published cases from many hospitals. Cohen, Morrison and Dao (2020); each "
    "image has its own licence, most CC BY-NC-SA.",
}


def simulated_from(source: str) -> str:
    return SIMULATED + source if is_real(source) else source


def is_real(source: str) -> bool:
    return source != SYNTHETIC_SOURCE and not source.startswith(SIMULATED)


def credit(source: str) -> str:
    if source.startswith(SIMULATED):
        return f"Faults simulated by this kit, on: {credit(source.removeprefix(SIMULATED))}"
    return _CREDITS.get(source, "Supplied by whoever ran the command; terms not recorded.")
