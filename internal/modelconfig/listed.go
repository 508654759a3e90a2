package modelconfig

import "reflect"

// Setting is one field of Settings in a form that C can be given, to which later releases add only names.
type Setting struct {
	Name, Text string
	Numbers    []float64
}

// Listed returns every field.
func (s *Settings) Listed() []Setting {
	var listed []Setting
	for field, value := range reflect.ValueOf(s).Elem().Fields() {
		setting := Setting{Name: field.Tag.Get("name")}
		if value.Kind() == reflect.String {
			setting.Text = value.String()
		} else {
			setting.Numbers = numbersOf(value)
		}
		listed = append(listed, setting)
	}
	return listed
}

// numbersOf is exact, since no size is over MaxSize.
func numbersOf(value reflect.Value) (numbers []float64) {
	switch value.Kind() {
	case reflect.Pointer:
		if value.IsNil() {
			return nil
		}
		return numbersOf(value.Elem())
	case reflect.Slice:
		for i := range value.Len() {
			numbers = append(numbers, numbersOf(value.Index(i))...)
		}
		return numbers
	case reflect.Bool:
		if value.Bool() {
			return []float64{1}
		}
		return []float64{0}
	default:
		return []float64{value.Convert(reflect.TypeFor[float64]()).Float()}
	}
}
