"""The labels of the 96 variables, exactly as they appear in MIMIC-III."""

INPUTS = [
    "Albumin 5%", "Dextrose 5%", "Lorazepam (Ativan)", "Calcium Gluconate", "Midazolam (Versed)",
    "Phenylephrine", "Furosemide (Lasix)", "Hydralazine", "Norepinephrine", "Magnesium Sulfate",
    "Nitroglycerin", "Insulin - Glargine", "Insulin - Humalog", "Insulin - Regular",
    "Heparin Sodium", "Morphine Sulfate", "Potassium Chloride", "Packed Red Blood Cells",
    "Gastric Meds", "D5 1/2NS", "LR", "K Phos", "Solution", "Sterile Water", "Metoprolol",
    "Piggyback", "OR Crystalloid Intake", "OR Cell Saver Intake", "PO Intake", "GT Flush",
    "KCL (Bolus)", "Magnesium Sulfate (Bolus)",
]  # fmt: skip
LABS = [
    "Albumin", "Alanine Aminotransferase (ALT)", "Alkaline Phosphatase", "Anion Gap",
    "Asparate Aminotransferase (AST)", "Base Excess", "Basophils", "Bicarbonate",
    "Bilirubin, Total", "Calcium, Total", "Calculated Total CO2", "Chloride", "Creatinine",
    "Eosinophils", "Glucose", "Hematocrit", "Hemoglobin", "Lactate", "Lymphocytes", "MCH", "MCHC",
    "MCV", "Magnesium", "Monocytes", "Neutrophils", "PT", "PTT", "Phosphate", "Platelet Count",
    "Potassium", "RDW", "Red Blood Cells", "Sodium", "Specific Gravity", "Urea Nitrogen",
    "White Blood Cells", "pCO2", "pH", "pO2",
]  # fmt: skip
OUTPUTS = [
    "Gastric Gastric Tube", "Stool Out Stool", "Urine Out Incontinent",
    "Ultrafiltrate Ultrafiltrate", "Foley", "Void", "Condom Cath", "Fecal Bag", "Ostomy (output)",
    "Chest Tube #1", "Chest Tube #2", "Jackson Pratt #1", "OR EBL", "Pre-Admission", "TF Residual",
]  # fmt: skip
DRUGS = [
    "Aspirin", "Bisacodyl", "Docusate Sodium", "D5W", "Humulin-R Insulin", "Potassium Chloride",
    "Magnesium Sulfate", "Metoprolol Tartrate", "Sodium Chloride 0.9%  Flush", "Pantoprazole",
]  # fmt: skip
# Some drugs share their names with inputs.
DRUG_LABELS = {drug: f"{drug} Drug" for drug in DRUGS}
VARIABLES = [*INPUTS, *LABS, *OUTPUTS, *DRUG_LABELS.values()]
