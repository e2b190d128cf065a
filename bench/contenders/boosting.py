"""scikit-learn's gradient boosting with its defaults, from a table's files to its test rows' predictions."""

import argparse

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

MOST_CATEGORIES = 255  # that it takes as such; the rarest are then missing


def read(path: str) -> pd.DataFrame:
    return pd.read_parquet(path) if path.endswith(".parquet") else pd.read_csv(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--data", "--test-data", "--target", "--task", "--out"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--dates", nargs="*", default=[])
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    train, test = (read(path).dropna(subset=options.target) for path in (options.data, options.test_data))
    y, truth = train.pop(options.target), test.pop(options.target)
    for table in (train, test):
        for name in options.dates:  # the three parts that fastdist takes
            moments = pd.to_datetime(table.pop(name))
            days = (moments - pd.Timestamp(0)) / pd.Timedelta(days=1)
            table[f"{name} days"], table[f"{name} hour"] = days, days % 1 * 24
            table[f"{name} weekday"] = moments.dt.day_of_week
    for name in train.select_dtypes(exclude=["number", "bool"]):
        known = sorted(train[name].value_counts().index[:MOST_CATEGORIES])
        for table in (train, test):
            table[name] = pd.Categorical(table[name].where(table[name].isin(known)), known)
    if options.task == "regression":
        model = HistGradientBoostingRegressor(categorical_features="from_dtype", random_state=options.seed)
        predicted = model.fit(train, y).predict(test[train.columns])
    else:
        model = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=options.seed)
        probabilities = model.fit(train, y).predict_proba(test[train.columns])
        is_binary = len(model.classes_) == 2
        predicted = probabilities[:, 1] if is_binary else model.classes_[probabilities.argmax(axis=1)]
        truth = truth == model.classes_[1] if is_binary else truth
    pd.DataFrame({"truth": truth, "predicted": predicted}).to_csv(options.out, index=False)


if __name__ == "__main__":
    main()
